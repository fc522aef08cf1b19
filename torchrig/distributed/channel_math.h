#pragma once

#include <ATen/core/Tensor.h>

// The passes over an activation that BatchNorm needs. Channels are dimension 1, and the vectors
// with one value a channel are float64. CPU tensors get one vectorised pass for each call.
namespace torchrig::detail {

/// Rows 0 and 1 hold the sums of w and of w * (x - centre), where w is `weights` if that is
/// defined, and otherwise x - centre.
at::Tensor channel_sums(const at::Tensor& x, const at::Tensor& centre, const at::Tensor& weights);

/// (x - centre) * scale + shift, plus other * other_scale if `other` is defined.
at::Tensor channel_affine(const at::Tensor& x, const at::Tensor& centre, const at::Tensor& scale,
                          const at::Tensor& shift, const at::Tensor& other = {},
                          const at::Tensor& other_scale = {});

/// A vector with one value a channel, shaped to broadcast against `x`.
at::Tensor per_channel(const at::Tensor& vector, const at::Tensor& x);

/// All dimensions of `x` but the channels.
at::DimVector batch_dimensions(const at::Tensor& x);

}  // namespace torchrig::detail
