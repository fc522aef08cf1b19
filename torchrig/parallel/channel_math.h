#pragma once

#include <span>
#include <vector>

#include <ATen/core/Tensor.h>

// The passes over an activation that BatchNorm needs on the CPU, one for each call. Channels are
// dimension 1.
namespace torchrig::detail {

/// One value a channel. They are on the host, where plain loops cost far less than operators would.
using Channels = std::vector<double>;

Channels to_channels(const at::Tensor& vector);
at::Tensor from_channels(std::span<const double> values, const at::TensorOptions& options);

/// The sums of w for all channels, then those of w * (x - centre), where w is `weights` if that is
/// defined, and otherwise x - centre.
Channels channel_sums(const at::Tensor& x, const Channels& centre, const at::Tensor& weights);

/// (x - centre) * scale + shift, plus other * other_scale if `other` is defined.
at::Tensor channel_affine(const at::Tensor& x, const Channels& centre, const Channels& scale,
                          Channels shift, const at::Tensor& other = {},
                          const Channels& other_scale = {});

/// A vector with one value a channel, shaped to broadcast against `x`.
at::Tensor per_channel(const at::Tensor& vector, const at::Tensor& x);

/// All dimensions of `x` but the channels.
at::DimVector batch_dimensions(const at::Tensor& x);

}  // namespace torchrig::detail
