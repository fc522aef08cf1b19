#include "torchrig/serve/residency.h"

#include <cstring>

#include "torchrig/core/storage.h"
#include "torchrig/io/pack_format.h"

namespace torchrig::detail {

Residency::Residency(const PoolOptions& pool_options, PoolHooks pool_hooks)
    : options(pool_options),
      hooks(std::move(pool_hooks)),
      timeline(options.timeline),
      arena(options.device, options.capacity_bytes),
      route(options.device, hooks) {}

Residency::Turn::Turn(Residency& residency, PoolLock& lock) : residency_(residency) {
  const uint64_t ticket = residency.next_ticket_++;
  residency.changed.wait(lock, [&] { return residency.serving_ == ticket; });
}

Residency::Turn::~Turn() {
  ++residency_.serving_;
  residency_.changed.notify_all();
}

void Residency::add(PooledModel& model) {
  const std::scoped_lock lock(mutex);
  models_.push_back(&model);
}

// It takes no Turn: its holder may be waiting for the very call in which this model is dropped.
void Residency::remove(PooledModel& model) {
  PoolLock lock(mutex);
  changed.wait(lock, [&] { return evicting_ != &model; });
  models_.remove(&model);
  ++removing_;
  free_regions(model, lock);
  --removing_;
  // Its copies may still be reading host memory that goes with it.
  wait_on_host(route.after_copies());
  wait_on_host(model.last_compute);
  changed.notify_all();
}

int64_t Residency::room_for(const PooledModel& model) const {
  int64_t room = arena.capacity();
  for (const PooledModel* other : models_) {
    if (other->pinned && other != &model) room -= other->weights->room();
  }
  return room;
}

bool Residency::map_if_warm(PooledModel& model, Region& region) const {
  // Some kernels round differently on other alignments than the allocator's.
  if (!options.map_cached_files || !route.is_direct() || !region.is_verbatim() ||
      !region.verified || region.file_offset() % 64 != 0 ||
      !region.parts[0].stored.blob->file->is_cached(region.file_offset(), region.bytes)) {
    return false;
  }
  region.mapped = model.weights->mapping_of(region) + region.file_offset();
  arena.discard(region.offset, region.room());
  return true;
}

bool Residency::place(PooledModel& model, const std::vector<Region*>& regions) {
  for (size_t i = 0; i < regions.size(); ++i) {
    regions[i]->offset = arena.allocate(regions[i]->room()).value_or(-1);
    if (regions[i]->is_placed()) continue;
    for (size_t k = 0; k < i; ++k)
      arena.free(std::exchange(regions[k]->offset, -1), regions[k]->room());
    return false;
  }
  model.placed += regions.size();
  std::vector<Region*> to_copy;
  for (Region* region : regions) {
    if (!map_if_warm(model, *region)) to_copy.push_back(region);
  }
  transfers.add(model, to_copy);
  return true;
}

void Residency::unbind(PooledModel& model, Region& region) const {
  if (std::exchange(region.bound, false)) model.weights->make_absent(region);
  model.is_settled = false;
}

void Residency::unplace(PooledModel& model, Region& region) {
  unbind(model, region);
  if (region.mapped != nullptr) discard_pages(std::exchange(region.mapped, nullptr), region.bytes);
  if (hooks.poison && route.is_direct())
    std::memset(arena.address(region.offset), 0xff, region.room());
  arena.free(std::exchange(region.offset, -1), region.room());
  region.arrival = nullptr;
  --model.placed;
}

void Residency::bind(Region& region) const {
  if (std::exchange(region.bound, true)) return;
  make_present(region.storage,
               region.mapped != nullptr ? region.mapped : arena.address(region.offset));
}

void Residency::free_regions(PooledModel& model, PoolLock& lock) {
  transfers.cancel(model, lock);
  route.copies_wait_for(model.last_compute);
  for (Region* region : model.weights->order()) {
    if (region->is_placed()) unplace(model, *region);
  }
}

void Residency::evict(PooledModel& model, PoolLock& lock) {
  if (model.placed == 0) return;
  evicting_ = &model;
  free_regions(model, lock);
  evicting_ = nullptr;
  ++stats.evictions;
  changed.notify_all();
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
    if (!place(*model, model->weights->order())) break;
  }
}

// Gives up, in this order: idle models, the training task's blocks, and the pinned models' places.
bool Residency::make_room(PooledModel& model, bool may_wait, PoolLock& lock,
                          const std::function<bool()>& fits) {
  for (bool compacted = false;;) {
    if (streaming == nullptr) {
      if (fits()) return true;
      if (PooledModel* victim = least_recently_used(&model)) {
        evict(*victim, lock);
        continue;
      }
      const bool is_quiet = std::ranges::none_of(models_, &PooledModel::in_use) && removing_ == 0;
      if (is_quiet && reservation_.empty()) {
        if (std::exchange(compacted, true)) return false;
        compact_pinned(lock);
        continue;
      }
    }
    if (!may_wait) return false;
    wants_reservation = !reservation_.empty();
    changed.notify_all();
    changed.wait(lock);
  }
}

bool Residency::bring_in(PooledModel& model, bool may_wait, PoolLock& lock) {
  if (model.placed == model.regions()) return true;
  evict(model, lock);
  const bool placed = make_room(model, may_wait, lock, [&] {
    return model.placed == model.regions() ||
           (arena.free_bytes() >= model.weights->room() && place(model, model.weights->order()));
  });
  if (placed) ++stats.loads;
  return placed;
}

bool Residency::clear_for_streaming(PooledModel& model, PoolLock& lock) {
  evict(model, lock);
  if (!make_room(model, true, lock, [&] { return arena.largest_hole() >= room_for(model); }))
    return false;
  streaming = &model;
  ++stats.loads;
  return true;
}

bool Residency::try_reserve(int64_t bytes, PoolLock& lock) {
  if (!reservation_.empty() || bytes == 0) return true;
  bytes = round_up(bytes, kBlockBytes);
  bool fits = false;
  // It never queues for a Turn, so that requests do not queue behind it.
  if (serving_ == next_ticket_ && streaming == nullptr) {
    const Turn turn(*this, lock);
    for (PooledModel* victim = nullptr;
         arena.free_bytes() < bytes && (victim = least_recently_used(nullptr)) != nullptr;) {
      evict(*victim, lock);
    }
    fits = arena.free_bytes() >= bytes;
    if (!fits && requests == 0 && removing_ == 0 &&
        std::ranges::none_of(models_, &PooledModel::in_use)) {
      fail("Training needs a workspace of ", bytes, " bytes, but pinned models leave ",
           arena.free_bytes(), ". Unpin one, or raise PoolOptions::capacity_bytes.");
    }
  }
  if (!fits) {
    changed.wait_for(lock, std::chrono::milliseconds(10));
    return false;
  }
  while (bytes > 0) {
    const int64_t size = std::min(bytes, arena.largest_hole());
    const int64_t offset = arena.allocate(size).value_or(0);
    arena.discard(offset, size);
    reservation_.emplace_back(offset, size);
    bytes -= size;
  }
  return true;
}

void Residency::release_reservation() {
  for (const auto& [offset, size] : std::exchange(reservation_, {})) arena.free(offset, size);
  wants_reservation = false;
  changed.notify_all();
}

}  // namespace torchrig::detail
