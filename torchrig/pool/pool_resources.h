#pragma once

#include "torchrig/pool/allocations.h"
#include "torchrig/pool/transfers.h"

namespace torchrig::detail {

/// What all parts of one pool work with. `mutex` guards whatever changes, here and in those parts,
/// and `changed` is notified whenever memory or a model may have become free.
struct PoolResources : Immovable {
  PoolResources(const PoolOptions& pool_options, PoolHooks pool_hooks)
      : options(pool_options),
        hooks(std::move(pool_hooks)),
        timeline(options.timeline),
        arena(options.device, options.capacity_bytes, hooks.is_shared),
        route(options.device) {}

  const PoolOptions options;
  const PoolHooks hooks;
  std::mutex mutex;
  std::condition_variable changed;
  PoolStats stats;
  Timeline timeline;
  Arena arena;
  Allocations allocations{arena};
  CopyRoute route;
  Transfers transfers{mutex, arena, route, timeline, stats, hooks};

  /// Requests that are waiting or running. Training stands still while there are any.
  std::atomic<int> requests = 0;
  /// The model that is larger than its room, and is passing through all of it.
  const PooledModel* streaming = nullptr;
  /// Counts uses of regions, for their `last_use`.
  uint64_t clock = 0;

  template <typename Number>
  void count(PooledModel& model, Number PoolStats::* figure,
             std::type_identity_t<Number> amount = 1) {
    stats.*figure += amount;
    model.stats.*figure += amount;
  }
};

}  // namespace torchrig::detail
