#pragma once

#include "torchrig/comm/team.h"

namespace torchrig::detail {

/// Bytes that all ranks of a team have in common, and that go away with the last of them. Undefined
/// if the ranks are not of one host, or, with a warning, if there is no room. Collective.
at::Tensor make_common_memory(Team& team, int64_t bytes);

}  // namespace torchrig::detail
