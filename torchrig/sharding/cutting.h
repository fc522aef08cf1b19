#pragma once

#include "torchrig/sharding/construction.h"
#include "torchrig/sharding/sharded_model.h"

namespace torchrig::detail {

/// Moves one tensor of a module, after the first of its tie. One on the meta device gets no memory
/// until it is loaded.
void move_slot(const ModuleTree& tree, const ModuleTree::Slot& slot, at::Device device);

/// Turns a module's parameters into shares, one at a time, and moves its buffers to `device`. A
/// module that is refused stays as it was. Collective.
std::shared_ptr<ShardedModel> cut_module(const ModuleView& module,
                                         const std::shared_ptr<ShareHolders>& holders,
                                         const FullyShardOptions& options, at::Device device,
                                         Construction& construction);

}  // namespace torchrig::detail
