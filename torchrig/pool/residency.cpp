#include "torchrig/pool/residency.h"

#include "torchrig/pool/comparison.h"

namespace torchrig::detail {

void Residency::add(PooledModel& model) {
  const std::scoped_lock lock(pool_.mutex);
  keep_open(model);
}

// A file has two descriptors, and most of the process's are left for the program.
void Residency::keep_open(PooledModel& model) {
  constexpr size_t kMostOpenModels = 64;
  model.weights->wake();
  with_open_files_.touch(&model);
  for (auto next = with_open_files_.begin();
       with_open_files_.size() > kMostOpenModels && *next != &model;) {
    PooledModel* old = *next++;
    if (old->calls > 0 || old->pending > 0 || old == being_admitted_) continue;
    old->weights->rest();
    with_open_files_.erase(old);
  }
}

void Residency::set_pinned(PooledModel& model, bool pinned) {
  model.pinned = pinned;
  model.is_kept() ? kept_.touch(&model) : kept_.erase(&model);
  pool_.changed.notify_all();
}

void Residency::set_lent(PooledModel& model, bool lent) {
  model.is_lent = lent;
  set_pinned(model, model.pinned);
}

void Residency::begin_call(PooledModel& model) {
  ++model.calls;
  ++calls_;
}

void Residency::end_call(PooledModel& model) {
  --model.calls;
  --calls_;
  with_memory_.touch(&model);
  pool_.changed.notify_all();
}

// It takes no Ticket: its holder may be waiting for the very call in which this model is dropped.
void Residency::remove(PooledModel& model) {
  PoolLock lock(pool_.mutex);
  pool_.changed.wait(lock, [&] { return evicting_ != &model; });
  set_pinned(model, false);
  with_memory_.erase(&model);
  with_open_files_.erase(&model);
  ++removing_;
  if (model.maps_files) model.weights->wake();
  placement_.unplace_all(model, lock);
  --removing_;
  // Its copies may still be reading host memory that goes with it.
  wait_on_host(pool_.route.after_copies());
  wait_on_host(model.last_compute);
  if (model.replacement && !model.replacement->hosts.empty())
    model.weights->adopt(std::move(*model.replacement));
  pool_.changed.notify_all();
}

std::unordered_set<const Allocation*> Residency::kept_by_others(const PooledModel& model,
                                                                int64_t& room_left) const {
  std::unordered_set<const Allocation*> allocations;
  room_left = pool_.arena.capacity();
  for (const PooledModel* other : kept_) {
    if (other == &model) continue;
    for (const Region* region : other->weights->order())
      room_left -= allocations.insert(region->allocation.get()).second ? region->room() : 0;
  }
  return allocations;
}

int64_t Residency::room_for(const PooledModel& model) const {
  int64_t room = 0;
  kept_by_others(model, room);
  return room;
}

bool Residency::can_fit(const PooledModel& model) const {
  if (model.weights->room() <= pool_.arena.free_bytes()) return true;
  int64_t room = 0;
  const auto kept = kept_by_others(model, room);
  for (const Region* region : model.weights->order())
    room -= kept.contains(region->allocation.get()) ? 0 : region->room();
  return room >= 0;
}

void Residency::evict(PooledModel& model, PoolLock& lock) {
  pool_.changed.wait(lock, [&] { return model.calls == 0; });
  if (model.placed == 0) return;
  evicting_ = &model;
  if (model.maps_files) keep_open(model);
  const AtExit done([&] {
    evicting_ = nullptr;
    pool_.changed.notify_all();
  });
  placement_.unplace_all(model, lock);
  with_memory_.erase(&model);
  pool_.count(model, &PoolStats::evictions);
}

void Residency::recover(PooledModel& model, PoolLock& lock) {
  being_admitted_ = &model;
  if (model.is_lent) return;
  if (model.weights->has_copies) evict(model, lock);
  if (!model.error && !model.replacement && !model.maps_files && model.placed == model.regions())
    return;
  keep_open(model);
  if (!model.error && !model.replacement && !model.weights->source_has_changed()) return;
  evict(model, lock);
  const AtExit renew([&] {
    ++model.generation;
    renew_allocations(*model.weights, pool_);
  });
  if (std::optional sources = std::exchange(model.replacement, std::nullopt)) {
    // Copies may still be reading the host memory that goes.
    wait_on_host(pool_.route.after_copies());
    model.weights->adopt(std::move(*sources));
  }
  if (model.error || model.weights->source_has_changed()) model.weights->reopen();
  model.error = nullptr;
}

PooledModel* Residency::least_recently_used(const PooledModel* spared) const {
  const auto found = std::ranges::find_if(with_memory_, [&](const PooledModel* model) {
    return model != spared && model->calls == 0 && !model->is_kept() && model->placed > 0;
  });
  return found != with_memory_.end() ? *found : nullptr;
}

// Pinned models can leave only small free ranges between them. Loading them again closes the gaps.
void Residency::compact_pinned(PoolLock& lock) {
  const auto next_pinned = [&](bool placed) {
    const auto found = std::ranges::find_if(kept_, [&](const PooledModel* m) {
      return !m->is_lent && m->regions() > 0 && (m->placed > 0) == placed;
    });
    return found != kept_.end() ? *found : nullptr;
  };
  while (PooledModel* model = next_pinned(true)) evict(*model, lock);
  while (PooledModel* model = next_pinned(false)) {
    keep_open(*model);
    with_memory_.touch(model);
    if (!placement_.place(*model, model->weights->order())) break;
    wait_for_shared(*model, lock);
  }
}

// Others can join only an allocation that has arrived.
void Residency::wait_for_shared(PooledModel& model, PoolLock& lock) try {
  evicting_ = &model;
  const AtExit done([&] {
    evicting_ = nullptr;
    pool_.changed.notify_all();
  });
  for (const Region* region : std::vector(model.weights->order())) {
    // The region has one reference, and the list of resident allocations another.
    if (region->allocation.use_count() > 2) pool_.transfers.wait_for(model, *region, lock);
  }
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): its next call tries again.
}

// Gives up, in this order: idle models, the training task's blocks, and the pinned models' places.
bool Residency::make_room(PooledModel& model, bool may_wait, PoolLock& lock,
                          const std::function<bool()>& fits) {
  for (bool compacted = false;;) {
    if (pool_.streaming == nullptr) {
      if (fits()) return true;
      if (PooledModel* victim = least_recently_used(&model)) {
        evict(*victim, lock);
        continue;
      }
      if (is_quiet() && !workspace_.is_held()) {
        if (std::exchange(compacted, true)) return false;
        compact_pinned(lock);
        continue;
      }
    }
    if (!may_wait) return false;
    workspace_.is_wanted = workspace_.is_held();
    pool_.changed.notify_all();
    pool_.changed.wait(lock);
  }
}

bool Residency::bring_in(PooledModel& model, bool may_wait, PoolLock& lock) {
  with_memory_.touch(&model);
  if (model.placed == model.regions()) return true;
  evict(model, lock);
  const auto place = [&](const std::vector<Region*>& regions) {
    int64_t room = 0;
    for (const Region* region : regions)
      room += region->allocation->is_resident() ? 0 : region->room();
    return model.placed == model.regions() ||
           (pool_.arena.free_bytes() >= room && placement_.place(model, regions));
  };
  // What it shares is held first, so that it stays when the others that have it make room.
  bool placed =
      make_room(model, may_wait, lock, [&] { return place(placement_.join_resident(model)); });
  if (!placed && model.placed > 0) {
    // Those allocations may lie so that the rest fits nowhere between them.
    placement_.unplace_all(model, lock);
    placed =
        may_wait && make_room(model, true, lock, [&] { return place(model.weights->order()); });
  }
  with_memory_.touch(&model);
  if (placed) pool_.count(model, &PoolStats::loads);
  return placed;
}

void Residency::begin_call_beside(PooledModel& model, PoolLock& lock) {
  if (model.placed == model.regions()) {
    pool_.count(model, &PoolStats::hits);
  } else {
    being_admitted_ = &model;
    keep_open(model);
    // One that can never fit would evict all others in vain.
    if (!can_fit(model) || !bring_in(model, false, lock)) pool_.count(model, &PoolStats::loads);
  }
  begin_call(model);
}

bool Residency::clear_for_streaming(PooledModel& model, PoolLock& lock) {
  evict(model, lock);
  // A lent model cannot move, so the free room may stay in pieces.
  const auto is_clear = [&] {
    const bool in_pieces = std::ranges::any_of(kept_, &PooledModel::is_lent);
    return (in_pieces ? pool_.arena.free_bytes() : pool_.arena.largest_free_range()) >=
           room_for(model);
  };
  if (!make_room(model, true, lock, is_clear)) return false;
  pool_.streaming = &model;
  pool_.count(model, &PoolStats::loads);
  return true;
}

bool Residency::clear_for_workspace(int64_t bytes, PoolLock& lock) {
  while (pool_.arena.free_bytes() < bytes) {
    PooledModel* victim = least_recently_used(nullptr);
    if (victim != nullptr) {
      evict(*victim, lock);
    } else if (pool_.requests == 0 && is_quiet()) {
      fail_as(Error::Kind::Capacity, "Training needs a workspace of ", bytes,
              " bytes, but pinned models leave ", pool_.arena.free_bytes(),
              ". Unpin one, or raise PoolOptions::capacity_bytes.");
    } else {
      return false;
    }
  }
  return true;
}

}  // namespace torchrig::detail
