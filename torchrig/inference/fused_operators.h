#pragma once

#include "torchrig/cpu/kernels/layer_kernels.h"
#include "torchrig/graph/graph.h"

// Note [Fused operators]
// Each stands for some nodes of a graph, and runs on our kernels. They go through the dispatcher,
// so pools and fully sharded models see which weights they use. One that cannot take its arguments,
// for their device, dtypes, sizes or strides, declines by returning None. The nodes that it
// replaced then run, so they alone say what is right and which errors there are.
namespace torchrig::detail {

/// A node for torchrig::NAME, which is registered from the first call on.
Node fused_node(std::string_view name);

/// Whether it is several linear layers at once, whose results are the same if it declines.
bool is_joined_linear(const c10::OperatorHandle& op);

/// What the operators' argument `activation` calls each ElementFunction that has one operand.
inline constexpr auto kActivationNames = std::to_array<std::string_view>(
    {"identity", "affine", "clamp", "leaky_relu", "elu", "hardsigmoid", "hardswish", "sigmoid",
     "silu", "tanh", "gelu", "gelu_tanh", "abs", "sqrt", "rsqrt"});

}  // namespace torchrig::detail
