#pragma once

#include "torchrig/cpu/real_tokens.h"
#include "torchrig/graph/graph.h"

namespace torchrig::detail {

/// Which nodes of a graph may leave out the padding. See Note [Real tokens].
struct TokenPlan {
  /// It is empty unless the graph has an "attention_mask" of a free batch and length.
  TokenPlan(const Graph& graph, const Values& values);

  /// For each of the graph's own nodes. Empty too if a node writes, as a value may have two forms.
  std::vector<TokenUse> uses;
  /// For each value, whether it is float32 [batch, length, width].
  std::vector<bool> is_by_token;
  /// Among the graph's inputs.
  size_t mask_place = 0;
  /// Whether most of its linear layers are packed.
  bool saves_most = false;
};

}  // namespace torchrig::detail
