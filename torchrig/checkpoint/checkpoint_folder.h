#pragma once

#include <filesystem>
#include <map>
#include <set>
#include <string>

#include "torchrig/core/posix.h"
#include "torchrig/io/json.h"
#include "torchrig/io/tensor_file.h"

namespace torchrig::detail {

/// All that goes into one checkpoint.
struct Snapshot {
  Json state;
  std::map<std::string, NamedTensors> files;
};

/// A folder of numbered checkpoints, locked against other jobs while this lives. A checkpoint is
/// written under another name, with a manifest of checksums, and then renamed.
class CheckpointFolder {
 public:
  static constexpr const char* kStateFile = "state.json";

  CheckpointFolder(std::filesystem::path path, int keep);

  bool has_checkpoints() const { return !list().empty(); }

  /// The name of the newest whole checkpoint, or an empty one if there is none at all. Warns of
  /// damaged ones, and throws if there is no other kind.
  std::string find_newest();

  void write(const Snapshot& snapshot);

 private:
  std::map<int64_t, std::filesystem::path> list() const;
  void prune();

  std::filesystem::path path_;
  int keep_;
  Descriptor lock_;
  int64_t last_number_ = 0;
  std::set<int64_t> damaged_;
};

}  // namespace torchrig::detail
