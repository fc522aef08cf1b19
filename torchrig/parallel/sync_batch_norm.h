#pragma once

#include "torchrig/comm/team.h"
#include "torchrig/parallel/join.h"

namespace torchrig::detail {

/// Those of aten::batch_norm.
struct BatchNormArguments {
  at::Tensor input;
  at::Tensor weight;  ///< This and the next three may be undefined.
  at::Tensor bias;
  at::Tensor running_mean;
  at::Tensor running_var;
  double momentum = 0;
  double eps = 0;
};

/// BatchNorm in training mode over the batches of all ranks, with one collective in the forward
/// pass and one in backward. Weight and bias get this rank's gradients, for DDP to average.
at::Tensor sync_batch_norm(Team& team, const BatchNormArguments& arguments);

/// Takes part in an announced BatchNorm collective with an empty batch.
void shadow_batch_norm(Team& team, const Announcement& announcement);

// What the CPU's form has in common with a device's.

constexpr const char* kBatchNormForwardCall = "BatchNorm's forward pass";
constexpr const char* kBatchNormBackwardCall = "BatchNorm's backward pass";

/// Those of the input, the weight and the bias, from differentiable operators, for a backward pass
/// that builds a graph. `count` is the number of values that all ranks have in a channel.
std::vector<at::Tensor> batch_norm_gradients_with_graph(Team& team, const at::Tensor& x,
                                                        const at::Tensor& weight,
                                                        const at::Tensor& count, double eps,
                                                        const at::Tensor& dy);

inline std::optional<at::Tensor> if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

}  // namespace torchrig::detail
