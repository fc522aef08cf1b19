#pragma once

#include <ATen/core/Tensor.h>

namespace torchrig::detail {

class Job;

/// Scales the gradients so that their joint norm is at most `max_norm`, and returns that norm as
/// it was. With a job, they are this rank's shares, and the norm is over all ranks.
at::Tensor clip_by_norm(at::TensorList gradients, double max_norm, double norm_type, Job* job);

void clip_by_value(at::TensorList gradients, double max_value);

}  // namespace torchrig::detail
