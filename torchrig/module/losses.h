#pragma once

#include <ATen/core/Reduction.h>
#include <ATen/core/Tensor.h>

#pragma GCC visibility push(default)
namespace torchrig {

struct LinearCrossEntropyOptions {
  /// The linear layer's, if it has one.
  at::Tensor bias = {};
  /// Mean or Sum.
  at::Reduction::Reduction reduction = at::Reduction::Mean;
  int64_t ignore_index = -100;
  double label_smoothing = 0;
  /// The rows whose logits exist at once.
  int64_t chunk_rows = 128;
};

/// cross_entropy(linear(input, weight), target), with the logits never whole. `target` has a class
/// for each row of `input`, in any shape. Each chunk's gradients are made with its loss, so there
/// are no more products than usual, and no gradients of gradients.
at::Tensor linear_cross_entropy(const at::Tensor& input, const at::Tensor& weight,
                                const at::Tensor& target,
                                const LinearCrossEntropyOptions& options = {});

}  // namespace torchrig
#pragma GCC visibility pop
