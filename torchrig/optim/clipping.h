#pragma once

#include <functional>

#include <ATen/core/Tensor.h>

namespace torchrig::detail {

class Job;

/// Gives the 2-norm of the gradient of an index, or an undefined tensor to leave that to LibTorch.
using KnownNorm = std::function<at::Tensor(size_t index)>;

struct Clipping {
  at::Tensor norm;
  /// What brings the norm down to its bound. Undefined where it is known to be 1.
  at::Tensor factor;
};

/// With a job, the gradients are this rank's shares, and the norm is over all ranks.
Clipping find_clipping(at::TensorList gradients, double max_norm, double norm_type,
                       const KnownNorm& known, Job* job);

/// An undefined factor changes nothing.
void scale_gradients(at::TensorList gradients, const at::Tensor& factor);

void clip_by_value(at::TensorList gradients, double max_value);

}  // namespace torchrig::detail
