#pragma once

#include <span>
#include <vector>

#include "torchrig/graph/graph.h"
#include "torchrig/graph/layers.h"

namespace torchrig::detail {

/// What a graph does with one weight, as far as that matters to a variant which changes it.
struct WeightUse {
  /// For the names of one tensor.
  void add(const WeightUse& other);

  bool is_read = false;
  bool is_looked_up = false;
  bool is_written = false;
  /// Whether each row of a batch can have its own. See Note [Adaptation].
  bool is_by_row = true;
  /// Whether its first size may be another: it is a table, or of a linear layer whose results only
  /// make the last dimension of `outputs`, through nodes that do not know their number.
  bool can_resize = true;
  /// Whether those nodes keep the results apart, so that more of them change none.
  bool can_pad = true;
  std::vector<size_t> outputs = {};
};

/// For each of the graph's first `weights` inputs. The others are as for why_rows_may_mix().
std::vector<WeightUse> weight_uses(Graph graph, const Values& values, size_t weights,
                                   std::span<const ValueId> batch, const Layers& layers);

}  // namespace torchrig::detail
