#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#pragma GCC visibility push(default)
namespace torchrig {

/// One checkpoint, as its manifest describes it.
struct CheckpointInfo {
  std::filesystem::path path;
  /// Counts the saves into its folder, from 1.
  int64_t number = 0;
  int version = 0;
  int ranks = 0;
  /// Of all its files, those that it shares with other checkpoints too.
  int64_t bytes = 0;
  std::vector<std::string> parts = {};
  /// What save() was given on rank 0.
  std::map<std::string, double> metrics = {};
  /// Why it cannot be resumed, as far as that shows without reading its tensors. Usually empty.
  std::string problem = {};
};

/// The checkpoints in a run's folder, oldest first. It takes no lock, so the run may be going on.
std::vector<CheckpointInfo> list_checkpoints(const std::filesystem::path& folder);

}  // namespace torchrig
#pragma GCC visibility pop
