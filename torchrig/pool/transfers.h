#pragma once

#include <condition_variable>
#include <list>

#include "torchrig/pool/arena.h"
#include "torchrig/pool/copy_route.h"
#include "torchrig/pool/pooled_model.h"
#include "torchrig/pool/timeline.h"

namespace torchrig::detail {

using PoolLock = std::unique_lock<std::mutex>;

/// The queue of copies into the arena, and the threads that work through it. All calls need the
/// pool's mutex, which those that take the lock may drop for a while.
class Transfers : Immovable {
 public:
  Transfers(std::mutex& mutex, Arena& arena, CopyRoute& route, Timeline& timeline, PoolStats& stats,
            const PoolHooks& hooks)
      : mutex_(mutex),
        arena_(arena),
        route_(route),
        timeline_(timeline),
        stats_(stats),
        hooks_(hooks) {}

  /// Queues regions that have a place. Neighbours of one group go as one copy.
  void add(PooledModel& model, const std::vector<Region*>& regions);

  /// Puts a region first, and returns once its copy is queued on the device. Throws the model's
  /// error, if a transfer has failed.
  void wait_for(PooledModel& model, const Region& region, PoolLock& lock);

  /// Puts a region last.
  void postpone(const Region& region);

  /// Hands what a call has not needed to the background.
  void end_call(PooledModel& model);

  /// Drops the model's transfers, and waits for any that has started.
  void cancel(PooledModel& model, PoolLock& lock);

 private:
  struct Transfer {
    PooledModel* model;
    std::vector<Region*> regions;
    int64_t from;  // Within the first region.
    int64_t bytes;
    bool
        from_memory;  // From host memory or the page cache, so that its cost is all processor time.
  };
  using Queue = std::list<Transfer>;

  bool extend_last(const PooledModel& model, Region& region);
  void work(const std::stop_token& stop);
  void run(Queue::iterator which, PoolLock& lock);
  void carry_out(const Transfer& transfer, bool in_parallel);
  void drop_queued(PooledModel& model);

  std::mutex& mutex_;
  Arena& arena_;
  CopyRoute& route_;
  Timeline& timeline_;
  PoolStats& stats_;
  const PoolHooks& hooks_;
  Queue queue_;
  int running_ = 0;
  std::condition_variable_any changed_;
  std::vector<std::jthread> threads_;
};

}  // namespace torchrig::detail
