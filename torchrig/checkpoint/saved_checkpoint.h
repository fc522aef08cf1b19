#pragma once

#include "torchrig/checkpoint/checkpoint_info.h"
#include "torchrig/checkpoint/shards.h"
#include "torchrig/checkpoint/snapshot.h"
#include "torchrig/core/scope.h"

namespace torchrig::detail {

/// What a checkpoint of any version holds for one rank. A rank that is new to the job gets what
/// rank 0 had. Tensors are private mappings of the files.
class SavedCheckpoint : Immovable {
 public:
  SavedCheckpoint(std::filesystem::path path, int rank);

  const std::filesystem::path& path() const { return path_; }
  /// With its ranks, kinds and values, whatever its version.
  const Manifest& manifest() const { return manifest_; }
  std::filesystem::path module_file(const std::string& part) const {
    return path_of_set(path_, part);
  }

  /// Gives this rank what rank 0 had of a part or a tensor, for one that is kept equal now.
  void drop_own(const std::string& name);

  /// The state of a part that is no module. See Note [Placeholders].
  c10::IValue part(const std::string& name);
  SavedShards& shards() { return shards_; }
  /// For each of an optimizer's groups, its parameters' names and whether they need a gradient.
  /// Null if they were not noted.
  const Json& groups(const std::string& part) const;

  /// A tensor of a module's or an optimizer's that is not taken from the module's file: this rank's
  /// differed, or that cannot hold it. It may be a placeholder, and is undefined for all others.
  at::Tensor tensor_apart(const std::string& name);

  std::optional<c10::IValue> value(const std::string& name) const;
  /// Null if they were not noted.
  const Json& bindings(const std::string& name) const;
  /// What an Ema's set_decay() had set.
  std::optional<double> decay(const std::string& part) const;
  /// None for a new rank, which keeps its own.
  c10::IValue generators() const;

 private:
  void read_version_1(int rank);
  c10::IValue own_or_common(const char* key, const std::string& name);

  std::filesystem::path path_;
  Manifest manifest_;
  Json common_;
  NamedTensors common_tensors_;
  SavedShards shards_;
  bool is_new_rank_ = false;
  Json own_;
  const NamedTensors* own_tensors_ = &common_tensors_;
};

CheckpointInfo describe_checkpoint(const std::filesystem::path& path, int64_t number);

}  // namespace torchrig::detail
