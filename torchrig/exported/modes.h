#pragma once

#include "torchrig/exported/draft.h"

// A graph is traced in one mode. These find what train() and eval() would change in it.
namespace torchrig::detail {

/// A mode that a layer cannot take in some graph.
struct ModeLimit {
  uint32_t layer;
  bool training;
  /// If not, the graph runs as it was exported, after a warning.
  bool is_refused;
  std::string message = {};
};

/// Turns each form of BatchNorm into aten::batch_norm, which is the one that gets synchronised.
void unify_batch_norms(Graph& graph, size_t value_count, const Layers& layers);

/// Makes dropout, BatchNorm and their like follow the modes of the chosen layers.
void follow_modes(Draft& draft, const std::vector<bool>& chosen, const Layers& layers);

/// The same for a file that does not say what reads the mode. It follows what the graph shows to
/// have been in training, and gives `layers` the modes that they were exported in. With
/// `same_in_eval`, what cannot be switched is meant to go on.
std::vector<ModeLimit> infer_modes(Draft& draft, Layers& layers, bool same_in_eval);

}  // namespace torchrig::detail
