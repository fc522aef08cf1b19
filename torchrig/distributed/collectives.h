#pragma once

#include "torchrig/distributed/job.h"

// Collectives on tensors of any dtype and layout, for a job of two or more ranks.
namespace torchrig::detail {

void all_reduce_any(Job& job, const at::Tensor& tensor, Reduce op);
void broadcast_any(Job& job, const at::Tensor& tensor, int root);
std::vector<at::Tensor> gather_any(Job& job, std::string_view what, const at::Tensor& tensor);

at::Tensor differentiable_sum(const std::shared_ptr<Job>& job, const at::Tensor& tensor);
at::Tensor differentiable_concatenate(const std::shared_ptr<Job>& job, const at::Tensor& tensor,
                                      int64_t dim);

/// The job, for a backward pass. Throws if the World has gone since the forward pass.
std::shared_ptr<Job> job_for_backward();

}  // namespace torchrig::detail
