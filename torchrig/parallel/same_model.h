#pragma once

#include "torchrig/comm/team.h"
#include "torchrig/module/tree.h"
#include "torchrig/parallel/ddp.h"

namespace torchrig::detail {

/// Throws on all ranks, with the first difference, unless they have the same tensors and options.
void require_same_model(Team& team, const ModuleTree& tree, const DdpOptions& options);

}  // namespace torchrig::detail
