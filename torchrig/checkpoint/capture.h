#pragma once

#include "torchrig/checkpoint/run.h"
#include "torchrig/checkpoint/shards.h"
#include "torchrig/checkpoint/snapshot.h"

namespace torchrig::detail {

/// A run's state on one rank at a save, and how that is laid out in files. SavedCheckpoint reads
/// them. It holds the run's own tensors, not copies.
///
/// Rank 0 stores the parts as it has them. Each rank stores what is its own: its generators, its
/// tracked values, its shards and shares, and any part or tensor in which it differs from rank 0.
class Capture {
 public:
  Capture(const Run& run, int rank, int ranks);

  const RunTensors& tensors() const { return tensors_; }

  /// Of all that no wrapper keeps equal among the ranks.
  std::string fingerprints() const;
  /// Call once, with rank 0's fingerprints().
  Snapshot snapshot(const std::string& of_rank_zero);

 private:
  /// The tensors and parts, by name, in which ranks may differ.
  std::vector<std::pair<std::string, c10::IValue>> unreplicated() const;
  Json common_state(NamedTensors& tensors);
  Json own_state(const std::string& of_rank_zero, NamedTensors& tensors) const;
  void add_module(const std::string& part, Snapshot& snapshot) const;

  const Run& run_;
  int rank_;
  RunTensors tensors_;
  OwnShards shards_;
  /// Of the parts that are no modules.
  std::map<std::string, c10::IValue> states_;
};

}  // namespace torchrig::detail
