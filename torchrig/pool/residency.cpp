#include "torchrig/pool/residency.h"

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
  if (std::exchange(model.pinned, pinned) == pinned) return;
  pinned_bytes_ += (pinned ? 1 : -1) * model.weights->room();
  pinned ? pinned_.touch(&model) : pinned_.erase(&model);
  pool_.changed.notify_all();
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

int64_t Residency::room_for(const PooledModel& model) const {
  return pool_.arena.capacity() - pinned_bytes_ + (model.pinned ? model.weights->room() : 0);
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
  if (!model.error && !model.replacement && !model.maps_files && model.placed == model.regions())
    return;
  keep_open(model);
  if (!model.error && !model.replacement && !model.weights->source_has_changed()) return;
  evict(model, lock);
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
    return model != spared && model->calls == 0 && !model->pinned && model->placed > 0;
  });
  return found != with_memory_.end() ? *found : nullptr;
}

// Pinned models can leave only small free ranges between them. Loading them again closes the gaps.
void Residency::compact_pinned(PoolLock& lock) {
  const auto next_pinned = [&](bool placed) {
    const auto found = std::ranges::find_if(pinned_, [&](const PooledModel* m) {
      return m->regions() > 0 && (m->placed > 0) == placed;
    });
    return found != pinned_.end() ? *found : nullptr;
  };
  while (PooledModel* model = next_pinned(true)) evict(*model, lock);
  while (PooledModel* model = next_pinned(false)) {
    keep_open(*model);
    with_memory_.touch(model);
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
  with_memory_.touch(&model);
  if (model.placed == model.regions()) return true;
  evict(model, lock);
  const bool placed = make_room(model, may_wait, lock, [&] {
    return model.placed == model.regions() || (pool_.arena.free_bytes() >= model.weights->room() &&
                                               placement_.place(model, model.weights->order()));
  });
  with_memory_.touch(&model);
  if (placed) pool_.count(model, &PoolStats::loads);
  return placed;
}

bool Residency::clear_for_streaming(PooledModel& model, PoolLock& lock) {
  evict(model, lock);
  if (!make_room(model, true, lock,
                 [&] { return pool_.arena.largest_free_range() >= room_for(model); }))
    return false;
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
