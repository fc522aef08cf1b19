#pragma once

#include "torchrig/comm/team.h"

// Communicator's collectives, for a team of two or more. They take tensors of any dtype and
// strides, and check that all ranks are in the same call.
namespace torchrig::detail {

void all_reduce_any(Team& team, const at::Tensor& tensor, Reduce op);
void broadcast_any(Team& team, const at::Tensor& tensor, int root);
at::Tensor reduce_scatter_any(Team& team, const at::Tensor& tensor, Reduce op);
at::Tensor all_gather_any(Team& team, const at::Tensor& tensor);
at::Tensor all_to_all_any(Team& team, const at::Tensor& tensor);
std::vector<at::Tensor> gather_any(Team& team, std::string_view what, const at::Tensor& tensor);

/// Gives all ranks the root's tensors, in place. They may be expanded or sparse. Those on a device
/// that the team does not serve stay as they are.
void broadcast_tensors(Team& team, std::string_view what, at::TensorList tensors, int root);

/// Calls `collective` once for the tensors on the CPU, and once for the others.
void by_device(at::TensorList tensors, const std::function<void(at::TensorList)>& collective);

}  // namespace torchrig::detail
