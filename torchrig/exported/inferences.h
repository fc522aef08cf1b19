#pragma once

#include "torchrig/exported/draft.h"

// What a file does not state, and its graph shows.
namespace torchrig::detail {

/// Marks the layers that are BatchNorms, and those whose weight has a sparse gradient.
void describe_layers(const Draft& draft, Layers& layers);

/// The file does not say which meta tensors were one. But the graph reads only one name of a tie,
/// so a layer that computes with another's weight, in place of its own, shows it.
void find_ties_without_values(Draft& draft);

/// Throws if the model gave a weight other values with `.data =`, which export drops.
void require_no_lost_writes(const Draft& draft);

/// Throws if one tensor was the example for two inputs, so that the graph reads only one of them.
void require_distinct_examples(const Draft& draft);

}  // namespace torchrig::detail
