#pragma once

#include "torchrig/sharding/lane.h"
#include "torchrig/sharding/sharded_model.h"

// From the ranks' terms to the shares of their mean. See Note [Gradient shares].
namespace torchrig::detail {

/// Takes the terms of these weights, and adds their mean within the team to the shares. On `lane`
/// it only starts that, and returns its number. Collective.
Lane::Number reduce_terms(ShardedModel& model, const std::vector<size_t>& indices, Lane* lane);

/// Ends a pass in which those were reduced: averages the shares over the teams, and gives all ranks
/// the first one's buffers. Collective among all.
void end_reductions(ShardedModel& model, const std::set<size_t>& indices);

}  // namespace torchrig::detail
