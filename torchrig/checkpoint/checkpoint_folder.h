#pragma once

#include <set>

#include "torchrig/checkpoint/checkpoints.h"
#include "torchrig/checkpoint/manifest.h"
#include "torchrig/core/posix.h"

namespace torchrig::detail {

/// A folder of numbered checkpoints, locked against other jobs while this lives. A checkpoint is
/// written in a staging folder, gets a manifest of checksums, and is then renamed. Only rank 0 has
/// one.
class CheckpointFolder {
 public:
  CheckpointFolder(std::filesystem::path path, const CheckpointOptions& options);

  bool has_checkpoints() const { return !numbered_folders(path_).empty(); }

  /// The name of the newest whole checkpoint, or an empty one if there is none at all. Warns of
  /// damaged ones, and throws if there is no other kind.
  std::string find_newest();
  /// The number of the best whole checkpoint by the options' metric, or else 0.
  int64_t find_best();

  /// Makes a staging folder, and returns its relative path. No two saves have the same, so that a
  /// rank of a job that was killed cannot write into a later one's.
  std::string begin();
  /// The name of the checkpoint before the one that was begun.
  std::string previous() const { return checkpoint_name(last_number_); }
  void commit(const std::string& staging, const Manifest& manifest);
  /// Ends a save, whether or not it was committed.
  void end();

 private:
  using Manifests = std::map<int64_t, Manifest>;
  /// Changes when an entry is added to the folder.
  using Stamp = std::tuple<int64_t, int64_t, uint64_t>;

  Stamp stamp() const;
  Manifests readable_manifests() const;
  /// Best first, and of equal ones the older. It leaves out damaged ones, and those with no number.
  std::vector<int64_t> ranking(const Manifests& manifests) const;
  /// Warns and remembers it if not, and returns why not.
  std::string why_not_whole(int64_t number, const std::filesystem::path& checkpoint);
  void prune();

  std::filesystem::path path_;
  const CheckpointOptions& options_;
  Descriptor lock_;
  int64_t last_number_ = 0;
  Stamp after_last_save_;
  std::set<int64_t> damaged_;
  /// Those that this job has written or checked.
  std::set<int64_t> whole_;
};

}  // namespace torchrig::detail
