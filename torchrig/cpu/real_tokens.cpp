// See Note [Real tokens].

#include "torchrig/cpu/real_tokens.h"

#include <ATen/Parallel.h>

#include "torchrig/cpu/activation_memory.h"

namespace torchrig::detail {
namespace {

thread_local RealTokens* present_tokens = nullptr;

}  // namespace

RealTokens::RealTokens(std::span<const int64_t> lengths)
    : outer_(std::exchange(present_tokens, lengths.empty() ? nullptr : this)) {
  for (const int64_t length : lengths) {
    starts_.push_back(starts_.back() + length);
    longest_ = std::max(longest_, length);
  }
}

RealTokens::~RealTokens() {
  present_tokens = outer_;
}

RealTokens* RealTokens::current() {
  return present_tokens;
}

const RealTokens* RealTokens::current_for(TokenUse wanted) {
  return present_tokens != nullptr && present_tokens->use == wanted ? present_tokens : nullptr;
}

bool RealTokens::fits(const at::Tensor& padded) const {
  return padded.dim() >= 2 && padded.size(0) + 1 == std::ssize(starts_) &&
         padded.size(1) == longest_;
}

// `visit` gets the row's place among the padded floats, that among the packed, and its real floats.
template <typename Visit>
void RealTokens::for_each_row(int64_t width, const Visit& visit) const {
  const int64_t grain = 1 + (at::internal::GRAIN_SIZE / (longest_ * width));
  at::parallel_for(0, std::ssize(starts_) - 1, grain, [&](int64_t first, int64_t end) {
    for (int64_t row = first; row < end; ++row)
      visit(row * longest_ * width, starts_[row] * width,
            (starts_[row + 1] - starts_[row]) * width);
  });
}

at::Tensor RealTokens::pack(const at::Tensor& padded) const {
  TORCH_INTERNAL_ASSERT(fits(padded) && padded.dim() == 3);
  const at::Tensor source = laid_out(padded);
  at::Tensor packed = new_activation({starts_.back(), 1, padded.size(2)});
  const auto* const from = source.const_data_ptr<float>();
  auto* const to = packed.mutable_data_ptr<float>();
  for_each_row(padded.size(2), [&](int64_t in_padded, int64_t in_packed, int64_t count) {
    std::copy_n(from + in_padded, count, to + in_packed);
  });
  return packed;
}

at::Tensor RealTokens::unpack(const at::Tensor& packed) const {
  TORCH_INTERNAL_ASSERT(packed.dim() == 3 && packed.size(0) == starts_.back());
  const at::Tensor source = laid_out(packed);
  const int64_t width = packed.size(2);
  at::Tensor padded = new_activation({std::ssize(starts_) - 1, longest_, width});
  const auto* const from = source.const_data_ptr<float>();
  auto* const to = padded.mutable_data_ptr<float>();
  for_each_row(width, [&](int64_t in_padded, int64_t in_packed, int64_t count) {
    std::fill(std::copy_n(from + in_packed, count, to + in_padded),
              to + in_padded + (longest_ * width), 0.0F);
  });
  return padded;
}

}  // namespace torchrig::detail
