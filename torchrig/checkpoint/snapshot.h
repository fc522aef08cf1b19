#pragma once

#include <unordered_set>

#include "torchrig/checkpoint/manifest.h"
#include "torchrig/io/tensor_file.h"

namespace torchrig::detail {

/// The tensors of one file, or of one index and its pieces.
struct TensorSet {
  NamedTensors tensors;
  /// The names of frozen parameters, which are likely to be the same in the next checkpoint.
  std::unordered_set<std::string> frozen = {};
};

/// All that one rank writes into a checkpoint, by the stems of its files.
struct Snapshot {
  std::map<std::string, Json> documents = {};
  std::map<std::string, TensorSet> sets = {};
  /// Whether the run has fully sharded tensors.
  bool has_shares = false;

  /// Replaces the tensors with copies on the CPU. Memory is reused from `previous`, since touching
  /// fresh pages would cost more than the copy.
  void copy_aside(const Snapshot& previous);

  /// Throws if a reader would refuse any file. With `previous`, which may name no checkpoint, the
  /// sets are written in pieces that later checkpoints can share.
  FileRecords write(const std::filesystem::path& folder,
                    const std::optional<std::filesystem::path>& previous) const;
};

/// Of the JSON that joins the files of a fully sharded module.
std::string stem_of_share_list(const std::string& part);

/// The file in a checkpoint, the index or the list of shares, that has the set with this stem.
std::filesystem::path path_of_set(const std::filesystem::path& checkpoint, const std::string& stem);

}  // namespace torchrig::detail
