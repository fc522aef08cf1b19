#pragma once

#include "torchrig/graph/graph.h"

namespace torchrig::detail {

/// How an input's example lay in memory. The exporter leaves out a contiguous() that the example
/// did not need, and native code has its strides compiled in.
class InputLayout {
 public:
  /// The order of its dimensions is that with all symbols at `typical_symbol`.
  explicit InputLayout(const ValueInfo& example, double typical_symbol = 61);

  /// Whether the example had neither gaps nor repeats.
  bool is_dense() const { return is_dense_; }
  /// Whether its dimensions are in the example's order, with or without gaps and repeats.
  bool has_its_order(const at::Tensor& tensor) const;
  bool has_its_strides(const at::Tensor& tensor) const;
  /// Whether it has no gaps, and its dimensions are in the example's order.
  bool is_dense_in_its_order(const at::Tensor& tensor) const;
  /// A copy for which that holds.
  at::Tensor arranged(const at::Tensor& tensor) const;

 private:
  Shape strides_;
  /// The dimensions, from the outermost in memory on.
  std::vector<int64_t> order_;
  bool is_dense_ = true;
};

}  // namespace torchrig::detail
