#pragma once

#include "torchrig/graph/graph.h"

// Passes for a call with no gradients, no autocast and the exported dtypes. They clear the way for
// fusion, and leave the values as they are.
namespace torchrig::detail {

/// Removes regions of no_grad and recomputation, custom backwards, and conversions and checks of
/// dtypes that do nothing in such a call.
void remove_training(Graph& graph, const Values& values);

/// Turns `x.relu_()` and its kin into `x.relu()`, where nothing else can see `x`.
void make_out_of_place(Graph& graph, const Values& values);

}  // namespace torchrig::detail
