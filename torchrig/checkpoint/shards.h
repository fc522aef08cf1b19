#pragma once

#include <unordered_map>

#include "torchrig/io/json.h"
#include "torchrig/io/tensor_file.h"

// Note [Placeholders]
// A tensor of which each rank has a shard appears in a value as a placeholder: a tensor on the meta
// device with the shape and the layout of the whole. In JSON it is an object with the key $shards,
// and each rank's file has its elements.
namespace torchrig::detail {

/// This rank's shards, for one save.
class OwnShards {
 public:
  OwnShards(int rank, int ranks) : rank_(rank), ranks_(ranks) {}

  /// `shard` has this rank's elements, in memory order, of a tensor that is laid out as `like`.
  /// If that is fully sharded in several teams, only the first one's shards are stored.
  at::Tensor placeholder(const at::Tensor& like, const at::Tensor& shard);
  /// Null if it is no placeholder. Otherwise its shard is among named() from then on.
  Json encode(const at::Tensor& tensor, const std::string& path);
  const NamedTensors& named() const { return named_; }

 private:
  struct Entry {
    at::Tensor placeholder;
    at::Tensor shard;
    /// The rank that stores each shard. Empty if each rank stores the one of its number.
    std::vector<int> owners;
  };

  int rank_;
  int ranks_;
  std::unordered_map<const void*, Entry> shards_;
  NamedTensors named_;
};

/// The shards in a checkpoint, from any number of ranks. A rank's file is opened when it is needed.
class SavedShards {
 public:
  explicit SavedShards(std::filesystem::path checkpoint) : checkpoint_(std::move(checkpoint)) {}

  at::Tensor placeholder(const Json& json);
  /// A copy of some of a placeholder's elements, in memory order.
  at::Tensor read(const at::Tensor& placeholder, int64_t begin, int64_t end);
  /// The values of a placeholder. Any other tensor stays as it is.
  at::Tensor whole(const at::Tensor& tensor);

  /// Those of a rank's file that are no shards.
  const NamedTensors& tensors_of(int rank);

 private:
  struct Saved {
    at::Tensor placeholder;
    std::string name;
    int64_t shard_size;
    std::vector<int> owners;
  };

  const TensorFile& file_of(int rank);

  std::filesystem::path checkpoint_;
  std::unordered_map<const void*, Saved> saved_;
  std::unordered_map<int, TensorFile> files_;
  std::unordered_map<int, NamedTensors> others_;
};

}  // namespace torchrig::detail
