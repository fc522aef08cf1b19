#pragma once

#include "torchrig/graph/graph.h"
#include "torchrig/graph/layers.h"

namespace torchrig::detail {

/// torch.export keeps the forward() of a torch.autograd.Function, and drops its backward().
/// Reentrant checkpointing is such a Function. This makes backward through them an error, or with
/// `accept` lets autograd follow their operators.
void guard_lost_gradients(Graph& graph, Values& values, const Layers& layers, bool accept);

}  // namespace torchrig::detail
