#pragma once

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "torchrig/comm/team.h"
#include "torchrig/core/streams.h"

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
  /// For some parameters, whether each differs among the ranks. A device's answer comes late.
  struct Comparison {
    std::vector<size_t> indices;
    LateCopy differs;
  };
  void compare_weights(bool on_cpu);
  void read_comparisons();

  Team& team_;
  std::vector<std::pair<std::string, at::Tensor>> parameters_;
  std::shared_ptr<StrayWatch> watch_;
  uint64_t passes_ = 0;
  std::deque<Comparison> comparisons_;
  bool has_warned_ = false;
};

/// Call before an optimizer steps these as they are. If a replica wants such warnings, it warns
/// once of gradients that no reduction has averaged.
void warn_if_not_averaged(at::TensorList parameters);

}  // namespace torchrig::detail
