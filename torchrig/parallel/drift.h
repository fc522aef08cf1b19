#pragma once

#include <memory>
#include <string>
#include <vector>

#include "torchrig/comm/team.h"

namespace torchrig::detail {

class StrayWatch;

/// Warns of ranks that train apart from each other, which averaged gradients cannot prevent. It
/// looks in few passes, so that it costs a long run nothing. Its replica's mutex guards it.
class DriftCheck : Immovable {
 public:
  /// The replica's parameters, each with its name.
  DriftCheck(Team& team, std::vector<std::pair<std::string, at::Tensor>> parameters);

  /// Counts a pass. Around 6 in 128, the first rank watches all backward passes for trained tensors
  /// that are in no replica. After passes 2, 4, 8 and so on, the ranks compare the start of each
  /// parameter. Collective.
  void end_pass();

 private:
  void compare_weights();

  Team& team_;
  std::vector<std::pair<std::string, at::Tensor>> parameters_;
  std::shared_ptr<StrayWatch> watch_;
  uint64_t passes_ = 0;
  bool has_compared_unequal_ = false;
};

/// Call before an optimizer steps these as they are. If a replica wants such warnings, it warns
/// once of gradients that no reduction has averaged.
void warn_if_not_averaged(at::TensorList parameters);

}  // namespace torchrig::detail
