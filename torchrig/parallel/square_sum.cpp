#include "torchrig/parallel/square_sum.h"

#include <cmath>
#include <numeric>

#include <ATen/ATen.h>

#include "torchrig/core/vectorize.h"
#include "torchrig/cpu/products.h"

namespace torchrig::detail {
namespace {

TORCHRIG_WIDE_VECTORS void add_squares(const float* values, int64_t count,
                                       std::array<double, 16>& lanes) {
  using Narrow [[gnu::vector_size(16), gnu::aligned(4), gnu::may_alias]] = float;
  using Wide [[gnu::vector_size(32)]] = double;
  Wide sums[4];
  std::memcpy(sums, lanes.data(), sizeof sums);
  for (; count >= 16; count -= 16, values += 16) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      const Wide wide = __builtin_convertvector(reinterpret_cast<const Narrow*>(values)[i], Wide);
      sums[i] += wide * wide;
    }
  }
  std::memcpy(lanes.data(), sums, sizeof sums);
  for (int64_t i = 0; i < count; ++i) lanes[i] += double{values[i]} * values[i];
}

// A version counter misses writes through data() and data_ptr(). But LibTorch calls a storage's
// materializer, and drops it, when it first gives out a pointer to write through.
template <typename Storage>
constexpr bool kHasMaterializer = requires(Storage& storage) { storage.has_materializer(); };

template <typename Storage>
void watch_for_writes(Storage& storage) {
  if constexpr (kHasMaterializer<Storage>) storage.set_materializer([](Storage* /*storage*/) {});
}

template <typename Storage>
bool is_watched_for_writes(const Storage& storage) {
  if constexpr (kHasMaterializer<Storage>) return storage.has_materializer();
  return false;
}

}  // namespace

bool SquareSum::supports(const at::Tensor& tensor) {
  return is_plain_float(tensor) && tensor.is_non_overlapping_and_dense();
}

SquareSum::SquareSum(const at::Tensor& tensor, int shards)
    : shard_size_(shard_stride(tensor.numel(), shards)), lanes_(shards) {}

void SquareSum::add(const at::Tensor& tensor, Range range) {
  while (range.size() > 0) {
    const int64_t shard = range.begin / shard_size_;
    const int64_t end = std::min(range.end, (shard + 1) * shard_size_);
    add_squares(tensor.const_data_ptr<float>() + range.begin, end - range.begin, lanes_[shard]);
    range.begin = end;
  }
}

at::Tensor SquareSum::norm() const {
  double sum = 0;
  for (const auto& lanes : lanes_) sum = std::accumulate(lanes.begin(), lanes.end(), sum);
  return at::scalar_tensor(static_cast<float>(std::sqrt(sum)), at::kFloat);
}

bool ReducedNorms::is_possible() {
  return kHasMaterializer<c10::StorageImpl>;
}

void ReducedNorms::start_reduction() {
  std::erase_if(seen_, [](const auto& entry) { return entry.second.storage.expired(); });
  for (auto& entry : seen_) entry.second.norm.reset();
}

bool ReducedNorms::can_remember(const at::Tensor& gradient) const {
  return !seen_.contains(gradient.storage().unsafeGetStorageImpl());
}

ReducedNorms::Seen& ReducedNorms::see(const at::Tensor& gradient) {
  const c10::Storage& storage = gradient.storage();
  const Seen now{storage.getWeakStorageImpl(), gradient.storage_offset(), gradient.numel(),
                 gradient._version()};
  return seen_.try_emplace(storage.unsafeGetStorageImpl(), now).first->second;
}

void ReducedNorms::remember(const at::Tensor& gradient, at::Tensor norm) {
  c10::StorageImpl& storage = *gradient.storage().unsafeGetStorageImpl();
  if (is_watched_for_writes(storage)) return;
  watch_for_writes(storage);
  see(gradient).norm = std::move(norm);
}

at::Tensor ReducedNorms::find(const at::Tensor& gradient) {
  const Seen& seen = see(gradient);
  const bool holds = is_watched_for_writes(*gradient.storage().unsafeGetStorageImpl()) &&
                     seen.offset == gradient.storage_offset() && seen.numel == gradient.numel() &&
                     seen.version == gradient._version();
  return holds ? seen.norm : at::Tensor();
}

}  // namespace torchrig::detail
