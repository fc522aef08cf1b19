#pragma once

#include "torchrig/parallel/reducer.h"

namespace torchrig::detail {

/// Returns the norm before clipping. `are_untouched` says that nothing of ours has changed the
/// gradients since backward, so that norms from their reduction may hold.
at::Tensor clip_by_norm(Reducer& reducer, double max_norm, double norm_type, bool are_untouched);

void clip_by_value(Reducer& reducer, double max_value);

}  // namespace torchrig::detail
