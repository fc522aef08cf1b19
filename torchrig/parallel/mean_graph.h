#pragma once

#include <vector>

#include "torchrig/comm/team.h"

namespace torchrig::detail {

/// One parameter's gradient before and after the reduction.
struct OwnAndMean {
  at::Tensor parameter;
  at::Tensor own;  ///< This rank's gradient. It may be undefined, or have no graph.
  at::Tensor mean;
};

/// After a backward pass with create_graph, sets each parameter's gradient to its mean, as a
/// function of the ranks' own gradients. They all hang on one node, so a backward pass through any
/// of them is one collective, whichever parameters each rank used.
void give_means_a_graph(Team& team, const std::vector<OwnAndMean>& gradients);

}  // namespace torchrig::detail
