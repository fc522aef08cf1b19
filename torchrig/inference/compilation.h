#pragma once

#include "torchrig/graph/graph.h"

namespace torchrig::detail {

/// The passes of compile_for_inference(), in their order.
inline constexpr auto kInferencePassNames =
    std::to_array<std::string_view>({"remove_training", "make_out_of_place", "fuse_layers",
                                     "join_linear_layers", "fuse_reductions", "fuse_chains"});

/// Whether this thread's calls may use fused operators now: the processor has our kernels, nothing
/// has turned them off, and there is no autocast.
bool may_use_fused_operators();

/// Makes a graph ready for calls on the CPU with no gradients, the exported dtypes and these modes.
/// It takes and gives what it did, though an output may have other strides.
void compile_for_inference(Graph& graph, const Values& values, const std::vector<bool>& is_training,
                           const std::vector<std::string>& disabled_passes);

/// The fusions that have gradients. The caller marks the last uses.
void compile_for_training(Graph& graph, const Values& values,
                          const std::vector<std::string>& disabled_passes);

}  // namespace torchrig::detail
