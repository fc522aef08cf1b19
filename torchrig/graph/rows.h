#pragma once

#include <span>

#include "torchrig/graph/graph.h"
#include "torchrig/graph/layers.h"

namespace torchrig::detail {

/// Empty if the graph is proved to make each row of its outputs from the same row of `batch` alone,
/// wherever that stands among however many. Else why not. `batch` are some of the graph's inputs,
/// and the proof is for calls in which they have one first size. The graph must be for one mode.
std::string why_rows_may_mix(const Graph& graph, const Values& values,
                             std::span<const ValueId> batch, const Layers& layers);

/// For each value, whether its first dimension has those rows outermost, so that each row has one
/// run of it. None has if rows may mix.
std::vector<bool> values_by_rows(const Graph& graph, const Values& values,
                                 std::span<const ValueId> batch, const Layers& layers);

}  // namespace torchrig::detail
