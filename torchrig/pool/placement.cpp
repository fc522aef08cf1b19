#include "torchrig/pool/placement.h"

#include <cstring>

#include "torchrig/core/storage.h"

namespace torchrig::detail {

bool Placement::map_if_warm(PooledModel& model, Region& region) const {
  // Some kernels round differently on other alignments than the allocator's.
  if (!pool_.options.map_cached_files || !pool_.route.is_direct() || !region.is_verbatim() ||
      !region.verified || region.file_offset() % 64 != 0 ||
      !region.parts[0].stored.blob->file->is_cached(region.file_offset(), region.bytes)) {
    return false;
  }
  region.mapped = model.weights->mapping_of(region) + region.file_offset();
  pool_.arena.discard(region.offset, region.room());
  return true;
}

bool Placement::place(PooledModel& model, const std::vector<Region*>& regions) {
  for (size_t i = 0; i < regions.size(); ++i) {
    regions[i]->offset = pool_.arena.allocate(regions[i]->room()).value_or(-1);
    if (regions[i]->is_placed()) continue;
    for (size_t k = 0; k < i; ++k)
      pool_.arena.free(std::exchange(regions[k]->offset, -1), regions[k]->room());
    return false;
  }
  model.placed += regions.size();
  std::vector<Region*> to_copy;
  for (Region* region : regions) {
    if (!map_if_warm(model, *region)) to_copy.push_back(region);
  }
  pool_.transfers.add(model, to_copy);
  return true;
}

void Placement::unbind(PooledModel& model, Region& region) const {
  if (std::exchange(region.bound, false)) model.weights->make_absent(region);
  model.is_settled = false;
}

void Placement::unplace(PooledModel& model, Region& region) {
  unbind(model, region);
  if (region.mapped != nullptr) discard_pages(std::exchange(region.mapped, nullptr), region.bytes);
  if (pool_.hooks.poison && pool_.route.is_direct())
    std::memset(pool_.arena.address(region.offset), 0xff, region.room());
  pool_.arena.free(std::exchange(region.offset, -1), region.room());
  region.arrival = nullptr;
  --model.placed;
}

void Placement::bind(Region& region) const {
  if (std::exchange(region.bound, true)) return;
  make_present(region.storage,
               region.mapped != nullptr ? region.mapped : pool_.arena.address(region.offset));
}

void Placement::unplace_all(PooledModel& model, PoolLock& lock) {
  pool_.transfers.cancel(model, lock);
  pool_.route.copies_wait_for(model.last_compute);
  for (Region* region : model.weights->order()) {
    if (region->is_placed()) unplace(model, *region);
  }
}

}  // namespace torchrig::detail
