// See Note [Equal weights].

#include "torchrig/pool/allocations.h"

#include <algorithm>

#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>

#include "torchrig/core/intercept.h"
#include "torchrig/core/ownership.h"
#include "torchrig/core/storage.h"

namespace torchrig::detail {
namespace {

bool has_been_written(Allocation& allocation) {
  const std::scoped_lock lock(allocation.writing);
  return allocation.is_written;
}

void before_write_to(c10::StorageImpl* storage) {
  const std::optional<RegionRecord> record = Ownership::find<RegionRecord>(storage);
  if (!record) return;
  Region& region = *record->region;
  const std::scoped_lock lock(region.allocation->writing);
  if (region.copy.defined()) return;
  if (region.allocation->holders == 1) {
    region.allocation->is_written = true;
    return;
  }
  const NoInterception hidden;
  const c10::InferenceMode plain(false);
  region.copy = at::for_blob(const_cast<void*>(storage->data()), region.bytes)
                    .options(at::dtype(at::kByte).device(storage->device()))
                    .target_device(storage->device())
                    .make_tensor()
                    .clone();
  make_present(region.storage, region.copy);
  *record->has_copies = true;
}

}  // namespace

bool Allocations::join(Region& region) {
  Allocation& allocation = *region.allocation;
  if (!allocation.is_resident() || allocation.missing > 0) return false;
  const std::scoped_lock lock(allocation.writing);
  if (allocation.is_written) return false;
  ++allocation.holders;
  region.offset = allocation.offset;
  return true;
}

bool Allocations::allocate(Region& region) {
  region.offset = arena_.allocate(region.room()).value_or(-1);
  if (!region.is_placed()) return false;
  if (region.allocation->is_resident())
    region.allocation = std::make_shared<Allocation>(region.allocation->sample);
  Allocation& allocation = *region.allocation;
  allocation.offset = region.offset;
  allocation.room = region.room();
  allocation.filler = &region;
  allocation.missing = allocation.holders = 1;
  allocation.is_written = false;
  if (allocation.sample)
    allocation.entry = resident_.emplace(*allocation.sample, region.allocation);
  return true;
}

void Allocations::leave(Region& region) {
  Allocation& allocation = *region.allocation;
  region.offset = -1;
  if (allocation.filler == &region) allocation.filler = nullptr;
  {
    const std::scoped_lock lock(allocation.writing);
    --allocation.holders;
  }
  free_if_unused(allocation);
}

void Allocations::free_if_unused(Allocation& allocation) {
  if (allocation.holders > 0 || allocation.readers > 0) return;
  arena_.free(std::exchange(allocation.offset, -1), allocation.room);
  if (allocation.sample) resident_.erase(allocation.entry);
}

std::vector<std::shared_ptr<Allocation>> Allocations::begin_reading(const Region& region) {
  constexpr size_t kMostCandidates = 8;
  const auto may_serve = [](Allocation& allocation) {
    return allocation.is_resident() && (allocation.missing == 0 || allocation.is_arriving()) &&
           !has_been_written(allocation);
  };
  std::vector<std::shared_ptr<Allocation>> found;
  const std::optional<Sample>& sample = region.allocation->sample;
  if (!sample) return found;
  if (may_serve(*region.allocation)) {
    if (region.allocation->missing > 0) found.push_back(region.allocation);
  } else {
    for (auto [next, end] = resident_.equal_range(*sample);
         next != end && found.size() < kMostCandidates; ++next) {
      const auto is_it = [&allocation = next->second](const auto& each) {
        return each.lock() == allocation;
      };
      if (may_serve(*next->second) && std::ranges::none_of(region.unequal, is_it))
        found.push_back(next->second);
    }
  }
  for (const auto& allocation : found) ++allocation->readers;
  return found;
}

void Allocations::end_reading(Allocation& allocation) {
  --allocation.readers;
  free_if_unused(allocation);
}

void copy_on_write(const Region& region) {
  if (region.allocation->sample && !region.copy.defined())
    refuse_writes(region.storage, &before_write_to);
}

}  // namespace torchrig::detail
