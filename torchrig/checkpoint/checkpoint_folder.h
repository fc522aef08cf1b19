#pragma once

#include <set>

#include "torchrig/checkpoint/checkpoints.h"
#include "torchrig/checkpoint/retention.h"
#include "torchrig/core/posix.h"

namespace torchrig::detail {

/// A folder of numbered checkpoints, locked against other jobs while this lives. A checkpoint is
/// written in a staging folder, gets a manifest of checksums, and is then renamed. Only rank 0 has
/// one.
class CheckpointFolder {
 public:
  CheckpointFolder(std::filesystem::path path, const CheckpointOptions& options);

  /// The name of the newest whole checkpoint, or an empty one if there is none at all. Warns of
  /// damaged ones, and throws if there is no other kind.
  std::string find_newest();
  /// The number of the line's best whole checkpoint by the options' metric, or else 0. Before a
  /// run has saved or resumed, the line is that of the newest.
  int64_t find_best();

  /// This run's lineage if it resumes that checkpoint, which may be in another folder.
  Lineage line_after(const std::filesystem::path& checkpoint) const;
  void set_line(Lineage line) { line_ = std::move(line); }

  /// Makes a staging folder, and returns its relative path. No two saves have the same, so that a
  /// rank of a job that was killed cannot write into a later one's.
  std::string begin();
  /// The name of the checkpoint before the one that was begun.
  std::string previous() const { return checkpoint_name(last_number_); }
  void commit(const std::string& staging, Manifest manifest);
  /// Ends a save, whether or not it was committed.
  void end();

 private:
  /// Changes when an entry is added to the folder.
  using Stamp = std::tuple<int64_t, int64_t, uint64_t>;

  Stamp stamp() const;
  /// Those that can be read.
  Manifests manifests_of(const Lineage& line) const;
  /// Warns and remembers it if not, and returns why not.
  std::string why_not_whole(int64_t number, const std::filesystem::path& checkpoint);
  /// For checkpoints from before there were lines.
  bool may_be_needed(int64_t number, const Manifest& manifest) const;
  void prune();

  std::filesystem::path path_;
  const CheckpointOptions& options_;
  Descriptor lock_;
  Lineage line_;
  int64_t last_number_ = 0;
  Stamp after_last_save_;
  std::set<int64_t> damaged_;
  /// Those that this job has written or checked.
  std::set<int64_t> whole_;
  bool has_saved_ = false;
};

}  // namespace torchrig::detail
