#pragma once

#include <map>

#include "torchrig/checkpoint/checkpoint_folder.h"
#include "torchrig/checkpoint/tracked_value.h"

namespace torchrig::detail {

/// What a checkpoint holds of a run, and how that is laid out in its files. Restoration reads them.
///
/// The parts are stored as rank 0 has them. Each rank adds what is its own: its generators, its
/// tracked values, and any part or tensor in which it differs from rank 0.
class RunState {
 public:
  static constexpr const char* kTensorFile = "state.safetensors";
  /// The key of a rank's own parts.
  static constexpr const char* kOwnParts = "loaders";

  explicit RunState(std::vector<CheckpointPart> parts);

  void track(const std::string& name, CheckpointPart access, bool is_plain);
  /// A program is at the same point at each run's first resume(), whatever it did since track().
  void note_start_of_values();

  const Parts& parts() const { return parts_; }
  const std::map<std::string, TrackedValue>& values() const { return values_; }
  /// Those of its modules and optimizers.
  std::vector<at::Tensor> parameters() const;

  /// Of all that no wrapper keeps equal among the ranks.
  std::string fingerprints() const;
  /// This rank's own state, for rank 0 to write, given that rank's fingerprints().
  std::string pack_own_state(int rank, const std::string& of_rank_zero) const;
  /// `packed` has that of each rank after the first. Collective, since a sharded optimizer gathers
  /// its state; only rank 0's result has contents. Its tensors are the run's own, not copies.
  Snapshot snapshot(int rank, const std::vector<std::string>& packed) const;

 private:
  /// The tensors and parts, by name, in which ranks may differ.
  std::vector<std::pair<std::string, c10::IValue>> unreplicated(const RunTensors& run) const;
  Json own_state(int rank, const RunTensors& run, NamedTensors& tensors) const;

  Parts parts_;
  std::map<std::string, TrackedValue> values_;
};

}  // namespace torchrig::detail
