#pragma once

#include "torchrig/comm/team.h"
#include "torchrig/module/tree.h"

namespace torchrig::detail {

/// Throws on all ranks, with the first difference, unless they have the same tensors and options.
/// `options` is one line that describes those.
void require_same_model(Team& team, const ModuleTree& tree, const char* caller,
                        const std::string& options);

}  // namespace torchrig::detail
