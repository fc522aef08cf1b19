#include "torchrig/exported/input_layout.h"

#include <numeric>
#include <ranges>

#include "torchrig/core/text.h"
#include "torchrig/graph/expression.h"

namespace torchrig::detail {
namespace {

// With one value for all symbols, which keeps the order of a dense tensor's strides.
double value_at(const Size& size, double symbol) {
  if (size.is_unknown()) return 0;
  const std::array<c10::IValue, 1> symbols{symbol};
  return Expression::parse(size.text(), [](const auto& /*path*/) { return size_t{0}; })
      .evaluate(symbols)
      .toScalar()
      .toDouble();
}

}  // namespace

InputLayout::InputLayout(const ValueInfo& example, double typical_symbol)
    : strides_(example.strides), order_(example.strides.size()) {
  const auto typical_value = [&](const Size& size) { return value_at(size, typical_symbol); };
  std::vector<double> strides;
  std::ranges::transform(strides_, std::back_inserter(strides), typical_value);
  std::iota(order_.begin(), order_.end(), 0);
  std::ranges::stable_sort(order_, std::greater(), [&](int64_t d) { return strides[d]; });
  double next = 1;
  for (const int64_t d : std::views::reverse(order_)) {
    is_dense_ = is_dense_ && (example.sizes[d] == 1 || strides[d] == next);
    next *= typical_value(example.sizes[d]);
  }
}

bool InputLayout::has_its_strides(const at::Tensor& tensor) const {
  if (is_dense_) return is_dense_in_its_order(tensor);
  return std::ranges::equal(strides_, tensor.strides(), {}, &Size::number);
}

bool InputLayout::has_its_order(const at::Tensor& tensor) const {
  int64_t outer = INT64_MAX;
  for (const int64_t d : order_) {
    if (tensor.size(d) <= 1 || tensor.stride(d) == 0) continue;
    if (tensor.stride(d) > outer) return false;
    outer = tensor.stride(d);
  }
  return true;
}

bool InputLayout::is_dense_in_its_order(const at::Tensor& tensor) const {
  if (tensor.layout() != at::kStrided || tensor.numel() == 0) return true;
  int64_t next = 1;
  for (const int64_t d : std::views::reverse(order_)) {
    if (tensor.size(d) != 1 && tensor.stride(d) != next) return false;
    next *= tensor.size(d);
  }
  return true;
}

at::Tensor InputLayout::arranged(const at::Tensor& tensor) const {
  std::vector<int64_t> back(order_.size());
  for (size_t i = 0; i < order_.size(); ++i) back[order_[i]] = static_cast<int64_t>(i);
  return tensor.permute(order_).contiguous().permute(back);
}

}  // namespace torchrig::detail
