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

}  // namespace torchrig::detail
