#pragma once

#include "torchrig/graph/graph.h"
#include "torchrig/graph/layers.h"

// A graph is traced in one mode. These find what train() and eval() would change in it.
namespace torchrig::detail {

/// A layer that acts as it was exported, whichever mode it is put in.
struct FixedMode {
  uint32_t layer;
  /// The mode that it cannot follow.
  bool training;
  std::string warning;
};

/// Turns each form of BatchNorm into aten::batch_norm, which is the one that gets synchronised.
void unify_batch_norms(Graph& graph, size_t value_count, const Layers& layers);

/// Makes dropout, BatchNorm and their like follow their layers' modes, and gives `layers` the modes
/// that they were exported in. `counters` marks the buffers that count BatchNorm's batches.
std::vector<FixedMode> follow_modes(Graph& graph, const Values& values,
                                    const std::vector<bool>& counters, Layers& layers);

}  // namespace torchrig::detail
