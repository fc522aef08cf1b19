#pragma once

#include <list>

#include "torchrig/serve/transfers.h"

namespace torchrig::detail {

/// Decides who has which part of a pool's arena. One mutex guards it all. Whoever changes which
/// models have memory holds a Turn, and turns are given in order, so that nobody starves.
class Residency : Immovable {
 public:
  Residency(const PoolOptions& options, PoolHooks hooks);

  class Turn : Immovable {
   public:
    Turn(Residency& residency, PoolLock& lock);
    ~Turn();

   private:
    Residency& residency_;
  };

  void add(PooledModel& model);
  void remove(PooledModel& model);

  /// The part of the arena that is not pinned by others.
  int64_t room_for(const PooledModel& model) const;

  /// These need a Turn.
  /// Places all of a model and queues its copies. Without `may_wait`, false if that must wait.
  bool bring_in(PooledModel& model, bool may_wait, PoolLock& lock);
  /// Makes all of room_for() free for a model that streams.
  bool clear_for_streaming(PooledModel& model, PoolLock& lock);
  void evict(PooledModel& model, PoolLock& lock);
  /// Evicts a model whose last load failed, or whose file has changed, and opens that file anew.
  void recover(PooledModel& model, PoolLock& lock);
  /// These do not.
  /// Takes blocks for a training task, or else waits for a change and returns false.
  bool try_reserve(int64_t bytes, PoolLock& lock);
  void release_reservation();
  /// Places all of these regions, or none, and queues their copies.
  bool place(PooledModel& model, const std::vector<Region*>& regions);
  void unplace(PooledModel& model, Region& region);
  /// Points an arrived region's storage at its memory.
  void bind(Region& region) const;
  void unbind(PooledModel& model, Region& region) const;
  /// Whether the model can run without a Turn, since nobody may take its memory.
  bool is_ready_and_pinned(const PooledModel& model) const {
    return model.pinned && model.is_settled && evicting_ == nullptr;
  }

  const PoolOptions options;
  const PoolHooks hooks;
  std::mutex mutex;
  std::condition_variable changed;
  PoolStats stats;
  Timeline timeline;
  Arena arena;
  CopyRoute route;
  Transfers transfers{mutex, arena, route, timeline, stats, hooks};

  /// Requests that are waiting or running. Training stands still while there are any.
  std::atomic<int> requests = 0;
  bool wants_reservation = false;
  bool has_training = false;
  const PooledModel* streaming = nullptr;
  uint64_t clock = 0;

 private:
  PooledModel* least_recently_used(const PooledModel* spared) const;
  bool make_room(PooledModel& model, bool may_wait, PoolLock& lock,
                 const std::function<bool()>& fits);
  void free_regions(PooledModel& model, PoolLock& lock);
  void compact_pinned(PoolLock& lock);
  bool map_if_warm(PooledModel& model, Region& region) const;

  std::list<PooledModel*> models_;
  std::vector<std::pair<int64_t, int64_t>> reservation_;
  const PooledModel* evicting_ = nullptr;
  int removing_ = 0;
  uint64_t next_ticket_ = 0;
  uint64_t serving_ = 0;
};

}  // namespace torchrig::detail
