#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <unordered_map>

#include "torchrig/core/scope.h"

namespace torchrig::detail {

/// Hands out blocks of memory on huge pages, and keeps those that come back, so that the kernel
/// need not fault them in again. Neighbours merge and are cut anew, so any size can reuse any
/// other. Not thread-safe. Blocks that are still out when it ends stay mapped.
///
/// What it keeps has two bounds:
/// - Blocks in use and kept stay within the recent peak of use, plus half the recent swing of use
///   and 16 MiB for the gaps. "Recent" is two periods, and a period ends after ten seconds, or when
///   eight times the swing has been handed out. So giving up too much costs little.
/// - It keeps at most a quarter of the memory that would otherwise be spare.
class BlockCache : Immovable {
 public:
  explicit BlockCache(std::function<int64_t()> spare_memory) : spare_(std::move(spare_memory)) {}
  ~BlockCache() { release(); }

  /// Null if the system has no memory to give.
  void* allocate(size_t bytes);
  bool owns(void* block) const { return in_use_.contains(block); }
  void free(void* block);
  /// Gives all that is kept back to the system.
  void release() { shrink_to(0); }

  int64_t kept_bytes() const { return kept_; }

 private:
  using Clock = std::chrono::steady_clock;
  struct Use {
    int64_t peak = 0;
    int64_t trough = 0;
  };

  bool map_more(int64_t bytes);
  void keep(uintptr_t start, int64_t bytes);
  void take(uintptr_t start, int64_t bytes);
  void shrink_to(int64_t bytes);
  void note_use();
  void measure_room();
  int64_t swing() const;
  int64_t most_to_keep(int64_t used) const;

  std::function<int64_t()> spare_;
  std::unordered_map<void*, int64_t> in_use_;
  // The same gaps, twice. No two touch.
  std::map<uintptr_t, int64_t> by_address_;
  std::set<std::pair<int64_t, uintptr_t>> by_size_;
  int64_t used_ = 0;
  int64_t kept_ = 0;
  // What all blocks together could take, when that was last measured.
  int64_t room_ = 0;
  Clock::time_point measured_;

  Use present_;
  Use previous_;
  int64_t handed_out_ = 0;
  Clock::time_point period_start_ = Clock::now();
};

}  // namespace torchrig::detail
