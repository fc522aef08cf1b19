#pragma once

#include <span>

#include "torchrig/graph/graph.h"

// Moving a run of nodes into a graph of its own.
namespace torchrig::detail {

/// The values that cross the ends of a run of nodes, each in the order of their numbers.
struct RunBorder {
  /// `reads` is count_reads() of the whole program.
  RunBorder(std::span<const Node> nodes, const std::vector<uint32_t>& reads);

  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;
};

/// Moves the nodes from `first` on into a graph that takes `inputs`, and then whatever else they
/// read. Arithmetic on what was there before stays, since later nodes may use it.
Graph take_tail(Graph& graph, size_t first, const std::vector<ValueId>& inputs,
                std::vector<Operand> outputs, const Values& values);

/// Turns each run of nodes that are in one checkpointed block, or in one chosen layer, into a node
/// that is recomputed in backward.
void add_recomputation(Graph& graph, const std::vector<bool>& chosen, const Values& values);

}  // namespace torchrig::detail
