#pragma once

#include "torchrig/io/json.h"

namespace torchrig::detail {

/// After run_decompositions(), a user's operator that writes to its arguments is wrapped in
/// auto_functionalized_v2. Gives the plain nodes for such a node: copies of the tensors that are
/// written to, the views of those that the operator takes, and the call.
std::vector<Json> unwrap_functionalized(const Json& node);

}  // namespace torchrig::detail
