#pragma once

#include "torchrig/pool/pool_resources.h"

namespace torchrig::detail {

/// Gives regions their places in the arena, and takes them away. A region goes from absent to
/// placed, with its copy queued, to bound, when tensors can read it. It never chooses what is to
/// go. All calls need the pool's mutex.
class Placement : Immovable {
 public:
  explicit Placement(PoolResources& pool) : pool_(pool) {}

  /// Places all of these regions, or none, and queues the copies of those that share no allocation.
  bool place(PooledModel& model, const std::vector<Region*>& regions);
  /// Places the regions whose allocations are resident, and returns the others that have no place.
  std::vector<Region*> join_resident(PooledModel& model);
  void unplace(PooledModel& model, Region& region);
  /// Cancels the model's copies first, for which it may drop the lock.
  void unplace_all(PooledModel& model, PoolLock& lock);

  /// Points an arrived region's storage at its memory.
  void bind(Region& region) const;
  void unbind(PooledModel& model, Region& region) const;

 private:
  bool map_if_warm(PooledModel& model, Region& region) const;
  std::byte* address_of(const Region& region) const;
  uint64_t fingerprint(const Region& region) const;
  void keep_writes(const PooledModel& model, Region& region) const;

  PoolResources& pool_;
};

}  // namespace torchrig::detail
