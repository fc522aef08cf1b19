#pragma once

#include "torchrig/sharding/comm_stream.h"
#include "torchrig/sharding/sharded_model.h"

// From the ranks' terms to the shares of their mean. See Note [Gradient shares].
namespace torchrig::detail {

/// Takes the terms of these weights, and adds their mean within the team to the shares. On
/// `comm_stream` it only starts that, and returns its number. Collective.
CommStream::Number reduce_terms(ShardedModel& model, const std::vector<size_t>& indices,
                                CommStream* comm_stream);

/// Averages the shares over the teams, if there are several, and gives them the first one's
/// buffers. Only the optimizer reads gradients, so that waits until it does. Collective among all.
void average_over_teams(ShardedModel& model);

}  // namespace torchrig::detail
