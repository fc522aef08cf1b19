#pragma once

#include "torchrig/graph/graph.h"

// Changes to a graph that leave its results as they are, bit for bit.
namespace torchrig::detail {

/// Removes the nodes that change nothing, and those whose results nothing reads.
void eliminate_dead_code(Graph& graph, const Values& values);

/// Moves the nodes that depend on `constants` alone into a graph of their own. That takes the
/// constants, and gives the values that `graph` needs beside its inputs.
Graph fold_constants(Graph& graph, const std::vector<ValueId>& constants,
                     Values& values);

/// Turns each run of nodes inside a chosen layer into a node that is recomputed in backward.
void recompute_layers(Graph& graph, const std::vector<bool>& chosen,
                      const Values& values);

/// Fills in Node::last_uses and Graph::unread. This comes after all other changes.
void mark_last_uses(Graph& graph);

}  // namespace torchrig::detail
