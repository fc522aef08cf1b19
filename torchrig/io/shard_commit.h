#pragma once

#include <deque>
#include <functional>
#include <vector>

#include "torchrig/io/file.h"

namespace torchrig::detail {

/// The names of one model's files: the whole one, or else shards and their index.
class ShardedName {
 public:
  /// `ending` is the end of `whole` that gives its format.
  ShardedName(std::filesystem::path whole, std::string ending);

  /// Shards count from 1. The only one is the whole file.
  std::filesystem::path shard(size_t number, size_t count) const;
  std::filesystem::path index() const { return whole_.string() + ".index.json"; }

  using WriteIndex = std::function<void(const std::vector<std::filesystem::path>& shards)>;

  /// Puts these files in the place of an earlier model, and removes the rest of that. At each
  /// moment the name opens as the old model or as the new one.
  void commit(std::deque<AtomicFile>& files, const WriteIndex& write_index) const;

 private:
  void commit_over_shards(std::deque<AtomicFile>& files, const WriteIndex& write_index) const;
  void remove_other_shards(size_t count) const;

  std::filesystem::path whole_;
  std::string ending_;
};

}  // namespace torchrig::detail
