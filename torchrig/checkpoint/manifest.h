#pragma once

#include <filesystem>
#include <map>
#include <set>
#include <string>

#include "torchrig/checkpoint/lineage.h"
#include "torchrig/io/json.h"

// The names in a run's folder, and each checkpoint's list of its files. docs/checkpoints.md has the
// format.
namespace torchrig::detail {

constexpr const char* kManifestFile = "manifest.json";
/// Of the JSON and the tensors that all ranks have in common.
constexpr const char* kCommonStem = "state";
/// Of the JSON and the tensors that are one rank's own.
std::string stem_of_rank(int rank);

std::string checkpoint_name(int64_t number);
/// The entries with such names.
std::map<int64_t, std::filesystem::path> numbered_folders(const std::filesystem::path& run);
/// Whether it is one, whole or damaged, and not what pruning left of a user's files.
bool holds_checkpoint(const std::filesystem::path& folder);

struct FileRecord {
  uint64_t bytes = 0;
  std::string xxh3;

  /// Reads the whole file.
  static FileRecord of(const std::filesystem::path& path);
  bool operator==(const FileRecord&) const = default;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(FileRecord, bytes, xxh3)

using FileRecords = std::map<std::string, FileRecord>;

struct Manifest {
  /// Only a checkpoint with fully sharded tensors needs the newest.
  static constexpr int kVersion = 3;
  static constexpr int kVersionWithoutShares = 2;
  enum class Depth : uint8_t { kSizes, kChecksums };

  int version = kVersionWithoutShares;
  FileRecords files = {};
  /// Version 1 has none of these. `kinds` has each part's, by its name.
  int ranks = 0;
  std::map<std::string, std::string> kinds = {};
  std::map<std::string, double> metrics = {};
  /// Torchrig 0.3 wrote neither: the names of the tracked values, and whose checkpoint it is.
  std::set<std::string> values = {};
  Lineage line = {};

  static Manifest read(const std::filesystem::path& checkpoint);
  void write(const std::filesystem::path& checkpoint) const;
  void verify(const std::filesystem::path& checkpoint, Depth depth) const;
};

}  // namespace torchrig::detail
