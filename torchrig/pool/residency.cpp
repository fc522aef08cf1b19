#include "torchrig/pool/residency.h"

namespace torchrig::detail {

void Residency::add(PooledModel& model) {
  const std::scoped_lock lock(pool_.mutex);
  models_.push_back(&model);
}

// It takes no Ticket: its holder may be waiting for the very call in which this model is dropped.
void Residency::remove(PooledModel& model) {
  PoolLock lock(pool_.mutex);
  pool_.changed.wait(lock, [&] { return evicting_ != &model; });
  models_.remove(&model);
  ++removing_;
  placement_.unplace_all(model, lock);
  --removing_;
  // Its copies may still be reading host memory that goes with it.
  wait_on_host(pool_.route.after_copies());
  wait_on_host(model.last_compute);
  pool_.changed.notify_all();
}

int64_t Residency::room_for(const PooledModel& model) const {
  int64_t room = pool_.arena.capacity();
  for (const PooledModel* other : models_) {
    if (other->pinned && other != &model) room -= other->weights->room();
  }
  return room;
}

void Residency::evict(PooledModel& model, PoolLock& lock) {
  if (model.placed == 0) return;
  evicting_ = &model;
  placement_.unplace_all(model, lock);
  evicting_ = nullptr;
  ++pool_.stats.evictions;
  pool_.changed.notify_all();
}

void Residency::recover(PooledModel& model, PoolLock& lock) {
  if (!model.error && (model.placed == model.regions() || !model.weights->source_has_changed()))
    return;
  evict(model, lock);
  model.weights->reopen();
  model.error = nullptr;
}

PooledModel* Residency::least_recently_used(const PooledModel* spared) const {
  PooledModel* oldest = nullptr;
  for (PooledModel* model : models_) {
    if (model == spared || model->in_use || model->pinned || model->placed == 0) continue;
    if (oldest == nullptr || model->last_use < oldest->last_use) oldest = model;
  }
  return oldest;
}

bool Residency::is_quiet() const {
  return std::ranges::none_of(models_, &PooledModel::in_use) && removing_ == 0;
}

// Pinned models can leave only small holes between them. Loading them again closes the gaps.
void Residency::compact_pinned(PoolLock& lock) {
  const auto next_pinned = [&](bool placed) {
    const auto found = std::ranges::find_if(models_, [&](const PooledModel* m) {
      return m->pinned && m->regions() > 0 && (m->placed > 0) == placed;
    });
    return found != models_.end() ? *found : nullptr;
  };
  while (PooledModel* model = next_pinned(true)) evict(*model, lock);
  while (PooledModel* model = next_pinned(false)) {
    if (!placement_.place(*model, model->weights->order())) break;
  }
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
  if (model.placed == model.regions()) return true;
  evict(model, lock);
  const bool placed = make_room(model, may_wait, lock, [&] {
    return model.placed == model.regions() || (pool_.arena.free_bytes() >= model.weights->room() &&
                                               placement_.place(model, model.weights->order()));
  });
  if (placed) ++pool_.stats.loads;
  return placed;
}

bool Residency::clear_for_streaming(PooledModel& model, PoolLock& lock) {
  evict(model, lock);
  if (!make_room(model, true, lock, [&] { return pool_.arena.largest_hole() >= room_for(model); }))
    return false;
  pool_.streaming = &model;
  ++pool_.stats.loads;
  return true;
}

bool Residency::clear_for_workspace(int64_t bytes, PoolLock& lock) {
  while (pool_.arena.free_bytes() < bytes) {
    PooledModel* victim = least_recently_used(nullptr);
    if (victim != nullptr) {
      evict(*victim, lock);
    } else if (pool_.requests == 0 && is_quiet()) {
      fail("Training needs a workspace of ", bytes, " bytes, but pinned models leave ",
           pool_.arena.free_bytes(), ". Unpin one, or raise PoolOptions::capacity_bytes.");
    } else {
      return false;
    }
  }
  return true;
}

}  // namespace torchrig::detail
