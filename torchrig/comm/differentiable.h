#pragma once

#include <torch/csrc/autograd/custom_function.h>

#include "torchrig/comm/team.h"

// Collectives that autograd records, for a team of two or more.
namespace torchrig::detail {

at::Tensor differentiable_sum(Team& team, const at::Tensor& tensor);
at::Tensor differentiable_concatenate(Team& team, const at::Tensor& tensor, int64_t dim);

/// For an autograd function whose backward is collective. A graph does not keep its team alive, so
/// saved_team() throws if that has gone.
void save_team(torch::autograd::AutogradContext& context, Team& team);
std::shared_ptr<Team> saved_team(torch::autograd::AutogradContext& context);

}  // namespace torchrig::detail
