#pragma once

#include "torchrig/module/tree.h"
#include "torchrig/sharding/fully_shard.h"

namespace torchrig::detail {

/// Sorts weights, which are given by their first slots, into blocks of their indices.
///
/// A submodule that fits is never cut, since its layers may run in any order. Neighbours that fit
/// together are joined. Very small layers among larger ones, such as norms, often run out of turn,
/// so they get a block of their own and drag nothing large with them.
std::vector<std::vector<size_t>> cut_into_blocks(
    const ModuleTree& tree, const std::vector<const ModuleTree::Slot*>& weights,
    const FullyShardOptions& options);

}  // namespace torchrig::detail
