#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "torchrig/core/posix.h"
#include "torchrig/core/range.h"

// Note [Shards and chunks]
// A tensor's elements, in memory order, are cut into one shard for each rank. A transport may work
// through the shards in chunks that fit in cache, and show each to its caller when it is ready.
namespace torchrig::detail {

/// The index of a tensor in a call's list, and a range of it that starts at a multiple of 16.
using Chunk = std::pair<size_t, Range>;
/// Is shown chunks on the calling thread, in order within each shard.
using ChunkVisitor = std::function<void(const std::vector<Chunk>&)>;

/// The size of the largest shard. It is a multiple of 16, so that vector loops split as they do
/// over the whole tensor.
inline int64_t shard_stride(int64_t numel, int ranks) {
  return round_up<int64_t>((numel + ranks - 1) / ranks, 16);
}

/// The last shards may be short, or empty.
inline Range shard_of(int64_t numel, int rank, int ranks) {
  const int64_t stride = shard_stride(numel, ranks);
  return {std::min(numel, rank * stride), std::min(numel, (rank + 1) * stride)};
}

}  // namespace torchrig::detail
