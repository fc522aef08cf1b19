#pragma once

#include "torchrig/graph/graph.h"

// Changes to a graph that leave its results as they are, bit for bit.
namespace torchrig::detail {

/// Removes the nodes that give back their input, where nothing writes to that.
void remove_identities(Graph& graph, const Values& values);

/// Turns `view` into `reshape`, where nothing writes to it. The exporter leaves out a contiguous()
/// that its example did not need, and another device's kernels give other strides.
void relax_views(Graph& graph, const Values& values);

/// Removes the nodes that do nothing but make results that nothing reads.
void eliminate_dead_code(Graph& graph);

/// Leaves only what runs with the layers in these modes.
void fix_modes(Graph& graph, const std::vector<bool>& is_training);

/// Moves `constants` from the graph's inputs into a graph of their own, and with `fold` the nodes
/// that depend on them alone too. That gives the values that `graph` now takes after its other
/// inputs.
Graph split_off_constants(Graph& graph, const std::vector<ValueId>& constants, Values& values,
                          bool fold);

/// Fills in Node::last_uses and Graph::unread. This comes after all other changes.
void mark_last_uses(Graph& graph);

}  // namespace torchrig::detail
