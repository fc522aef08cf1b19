#pragma once

#include <ATen/core/Tensor.h>

#include "torchrig/cpu/product_choice.h"

namespace torchrig::detail {

/// Whether convolution_gradients() takes these tensors of a convolution with a stride, padding and
/// dilation of 1, and gains on them.
bool convolution_gradients_gain(const at::Tensor& gradient, const at::Tensor& input,
                                const at::Tensor& weight, Bounds bounds);

/// The gradients of a 3 by 3 convolution's input and weight, channels last, each only if wanted.
/// Winograd's F(2x2, 3x3) gets them with 16 multiplications for every 36. It is as exact as the
/// plain sums, but an infinity turns the neighbours in its tile into NaN.
std::pair<at::Tensor, at::Tensor> convolution_gradients(ProductKernel kernel,
                                                        const at::Tensor& gradient,
                                                        const at::Tensor& input,
                                                        const at::Tensor& weight, bool of_input,
                                                        bool of_weight);

}  // namespace torchrig::detail
