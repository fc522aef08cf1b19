#pragma once

#include <unordered_set>

#include "torchrig/pool/placement.h"
#include "torchrig/pool/recent.h"
#include "torchrig/pool/ticket_lock.h"
#include "torchrig/pool/workspace.h"

namespace torchrig::detail {

/// Decides which models have memory: those that are pinned or in use, and then the most recently
/// used. add() and remove() take the pool's mutex, and all else needs it. The calls that are given
/// the lock may drop it, and need a Ticket.
class Residency : Immovable {
 public:
  Residency(PoolResources& pool, Placement& placement, Workspace& workspace)
      : pool_(pool), placement_(placement), workspace_(workspace) {}

  void add(PooledModel& model);
  void remove(PooledModel& model);

  void set_pinned(PooledModel& model, bool pinned);
  /// A lent model is pinned, stays just where it is, and takes no other weights.
  void set_lent(PooledModel& model, bool lent);
  void begin_call(PooledModel& model);
  void end_call(PooledModel& model);

  /// The part of the arena that is not pinned by others.
  int64_t room_for(const PooledModel& model) const;
  /// Whether all of it fits in that, beside what it shares with them.
  bool can_fit(const PooledModel& model) const;
  /// Whether the model can run without a Ticket, since nobody may take its memory.
  bool is_ready_and_pinned(const PooledModel& model) const {
    return model.pinned && model.is_settled && !model.maps_files && !model.replacement &&
           !model.weights->has_copies && evicting_ == nullptr;
  }

  /// Places all of a model and queues its copies. Without `may_wait`, false if that must wait.
  bool bring_in(PooledModel& model, bool may_wait, PoolLock& lock);
  /// Begins a call of a model that runs beside another, and places it if that needs no wait.
  void begin_call_beside(PooledModel& model, PoolLock& lock);
  /// Makes all of room_for() free for a model that streams.
  bool clear_for_streaming(PooledModel& model, PoolLock& lock);
  /// Evicts idle models until a workspace fits. False if it does not yet; throws if it never will.
  bool clear_for_workspace(int64_t bytes, PoolLock& lock);
  void evict(PooledModel& model, PoolLock& lock);
  /// Makes a model's source ready to be read. One whose last load failed, whose file has changed,
  /// or that has a replacement or a region outside the arena is evicted first.
  void recover(PooledModel& model, PoolLock& lock);

 private:
  PooledModel* least_recently_used(const PooledModel* spared) const;
  bool is_quiet() const { return calls_ == 0 && removing_ == 0; }
  void keep_open(PooledModel& model);
  bool make_room(PooledModel& model, bool may_wait, PoolLock& lock,
                 const std::function<bool()>& fits);
  void compact_pinned(PoolLock& lock);
  void wait_for_shared(PooledModel& model, PoolLock& lock);
  std::unordered_set<const Allocation*> kept_by_others(const PooledModel& model,
                                                       int64_t& room_left) const;

  PoolResources& pool_;
  Placement& placement_;
  Workspace& workspace_;
  /// Each has all the models that it is named for, and `with_memory_` may have more.
  Recent<PooledModel> with_memory_;
  Recent<PooledModel> with_open_files_;
  Recent<PooledModel> kept_;
  int calls_ = 0;
  const PooledModel* evicting_ = nullptr;
  /// The last to go through recover(). It may be waiting for room, with its files about to be read.
  const PooledModel* being_admitted_ = nullptr;
  int removing_ = 0;
};

}  // namespace torchrig::detail
