#pragma once

#include "torchrig/graph/graph.h"
#include "torchrig/io/json.h"

namespace torchrig::detail {

/// From a node's metadata. A trace is evidence for refusing, and its absence proves nothing.
Origin read_origin(const Json& metadata);

}  // namespace torchrig::detail
