#pragma once

#include <bit>

#include <ATen/ATen.h>

#include "torchrig/pool/region.h"

namespace torchrig::detail {

/// Hands out host memory for regions whose total is known. LibTorch rounds a pinned allocation up
/// to a power of two, so those come in such sizes, and each is filled before a smaller one is made.
class HostMemory {
 public:
  HostMemory(int64_t total, bool pinned) : left_(total), pinned_(pinned) {}

  at::Tensor take(const Region& region) {
    const int64_t room = region.room();
    auto chunk = std::ranges::find_if(
        chunks_, [&](const Chunk& c) { return c.bytes.numel() - c.used >= room; });
    if (chunk == chunks_.end()) {
      const auto size = static_cast<int64_t>(
          pinned_ ? std::max(std::bit_ceil<uint64_t>(room), std::bit_floor<uint64_t>(left_))
                  : left_);
      chunk =
          chunks_.insert(chunk, {at::empty({size}, at::dtype(at::kByte).pinned_memory(pinned_))});
    }
    left_ -= room;
    return chunk->bytes.narrow(0, std::exchange(chunk->used, chunk->used + room), region.bytes);
  }

 private:
  struct Chunk {
    at::Tensor bytes;
    int64_t used = 0;
  };
  int64_t left_;
  bool pinned_;
  std::vector<Chunk> chunks_;
};

}  // namespace torchrig::detail
