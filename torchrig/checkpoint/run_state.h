#pragma once

#include <map>

#include "torchrig/checkpoint/checkpoint_folder.h"
#include "torchrig/checkpoint/checkpoint_part.h"

namespace torchrig::detail {

/// What a checkpoint holds of a run, and how that is laid out in its files.
class RunState {
 public:
  explicit RunState(std::vector<CheckpointPart> parts);

  /// Adds a value that each rank saves for itself.
  void track(const std::string& name, CheckpointPart value);

  /// Those of its modules and optimizers.
  std::vector<at::Tensor> parameters() const;

  /// What only this rank knows, for rank 0 to write.
  std::string pack_own_state(int rank) const;
  /// `packed` has that of each rank after the first. Collective, since a sharded optimizer gathers
  /// its state; only rank 0's result has contents. Its tensors are the run's own, not copies.
  Snapshot snapshot(int rank, const std::vector<std::string>& packed) const;

  void restore(const std::filesystem::path& checkpoint, int rank) const;

 private:
  c10::IValue own_state() const;

  std::map<std::string, CheckpointPart> parts_;
  std::map<std::string, CheckpointPart> values_;
};

}  // namespace torchrig::detail
