#pragma once

#include "torchrig/graph/graph.h"

// Passes that put fused operators in place of float32 nodes. See Note [Fused operators]. They
// change the rounding. With `keeps_strides`, they leave what would change a result's strides.
namespace torchrig::detail {

/// Linear layers and convolutions, each with the BatchNorm, residual and activation after it.
void fuse_layers(Graph& graph, const Values& values, bool keeps_strides);

/// The fused linear layers that have one input and no epilogue but a bias, as Q, K and V do.
void join_linear_layers(Graph& graph, const Values& values);

/// Attention, LayerNorm, RMSNorm and pools. They all may change strides.
void fuse_reductions(Graph& graph, const Values& values);

/// Element-wise operators, as many in one as can be. They may change strides.
void fuse_chains(Graph& graph, const Values& values);

/// The same with gradients and with LibTorch's strides, for smooth functions on one shape, where
/// backward then keeps no more tensors.
void fuse_trained_chains(Graph& graph, const Values& values);

}  // namespace torchrig::detail
