#pragma once

#include "torchrig/checkpoint/checkpoint_folder.h"
#include "torchrig/checkpoint/snapshot.h"
#include "torchrig/comm/team.h"

namespace torchrig::detail {

/// The writing of one checkpoint. Rank 0 makes a staging folder, each rank writes its snapshot
/// there, and rank 0 commits them all. A rank that cannot see that folder sends its files instead.
struct JointWrite {
  Team* team;                ///< Null for a lone rank.
  CheckpointFolder* folder;  ///< Null but on rank 0.
  std::filesystem::path run;
  bool shares_unchanged;

  /// Collective. It adds the ranks and the files to rank 0's `manifest`.
  void operator()(const Snapshot& snapshot, Manifest manifest) const;
};

}  // namespace torchrig::detail
