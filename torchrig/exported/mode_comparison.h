#pragma once

#include "torchrig/exported/draft.h"

namespace torchrig::detail {

/// For each layer, whether it or one inside it does something else in `evaluating` than it does in
/// `switched` when all layers are in eval mode. Both are traces of one method.
std::vector<bool> layers_that_differ(const Draft& switched, const Draft& evaluating,
                                     const Layers& layers);

}  // namespace torchrig::detail
