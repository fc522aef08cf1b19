#pragma once

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "torchrig/comm/team.h"
#include "torchrig/core/streams.h"

namespace torchrig::detail {

class Replica;
class StrayWatch;

/// Stops ranks that train apart from each other, which averaged gradients cannot prevent. It looks
/// in few passes, so that it costs a long run nothing. Its replica's mutex guards it.
class DriftCheck : Immovable {
 public:
  /// The replica's parameters, each with its name.
  DriftCheck(Team& team, std::vector<std::pair<std::string, at::Tensor>> parameters);

  /// Counts a pass. Around 6 in 128, the ranks watch all backward passes for strays that are being
  /// trained. After passes 2, 4, 8 and so on, and each 256th, they compare the start of each
  /// parameter. Collective, and throws on all ranks.
  void end_pass();

 private:
  /// For some parameters, whether each differs among the ranks. A device's answer comes late.
  struct Comparison {
    std::vector<size_t> indices;
    LateCopy differs;
  };

  void compare_strays(StrayWatch& watch);
  void compare_weights(bool on_cpu);
  void read_comparisons();

  Team& team_;
  std::vector<std::pair<std::string, at::Tensor>> parameters_;
  std::shared_ptr<StrayWatch> watch_;
  uint64_t passes_ = 0;
  std::deque<Comparison> comparisons_;
};

/// Whether nothing keeps a tensor equal among the ranks, and it was not declared this rank's own.
bool is_stray(const at::Tensor& leaf, const std::vector<std::shared_ptr<Replica>>& replicas);

/// Call before an optimizer steps these as they are. If a replica checks for drift, it throws for
/// gradients that no reduction has averaged.
void require_averaged(at::TensorList parameters);

}  // namespace torchrig::detail
