#include "torchrig/pool/placement.h"

#include <cstring>

#include <ATen/ATen.h>
#include <c10/core/DeviceGuard.h>

#include "torchrig/core/intercept.h"
#include "torchrig/core/storage.h"
#include "torchrig/io/checksum.h"

namespace torchrig::detail {

bool Placement::map_if_warm(PooledModel& model, Region& region) const {
  // Some kernels round differently on other alignments than the allocator's.
  if (!pool_.options.map_cached_files || !pool_.route.is_direct() || !region.is_verbatim() ||
      !region.parts[0].is_parameter || !region.verified || region.file_offset() % 64 != 0 ||
      !region.parts[0].stored.blob->file->is_cached(region.file_offset(), region.bytes)) {
    return false;
  }
  region.mapped = model.weights->mapping_of(region) + region.file_offset();
  model.maps_files = true;
  pool_.arena.discard(region.offset, region.room());
  return true;
}

bool Placement::place(PooledModel& model, const std::vector<Region*>& regions) {
  std::vector<Region*> to_copy;
  for (size_t i = 0; i < regions.size(); ++i) {
    if (Allocations::join(*regions[i])) continue;
    to_copy.push_back(regions[i]);
    if (pool_.allocations.allocate(*regions[i])) continue;
    for (size_t k = 0; k < i; ++k) pool_.allocations.leave(*regions[k]);
    return false;
  }
  model.placed += regions.size();
  if (to_copy.size() < regions.size()) {
    const Event arrival = pool_.route.after_copies();
    for (Region* region : regions) region->arrival = arrival;
  }
  std::erase_if(to_copy, [&](Region* region) { return map_if_warm(model, *region); });
  pool_.transfers.add(model, to_copy);
  return true;
}

std::vector<Region*> Placement::join_resident(PooledModel& model) {
  std::vector<Region*> others;
  Event arrival;
  for (Region* region : model.weights->order()) {
    if (region->is_placed()) continue;
    if (!Allocations::join(*region)) {
      others.push_back(region);
      continue;
    }
    if (!arrival) arrival = pool_.route.after_copies();
    region->arrival = arrival;
    ++model.placed;
  }
  return others;
}

void Placement::unbind(PooledModel& model, Region& region) const {
  if (std::exchange(region.bound, false)) model.weights->make_absent(region);
  model.is_settled = false;
}

std::byte* Placement::address_of(const Region& region) const {
  if (region.copy.defined()) return static_cast<std::byte*>(region.copy.data_ptr());
  return region.mapped != nullptr ? region.mapped : pool_.arena.address(region.offset);
}

// Note [Writes to pooled tensors]
// A region that may differ from its source goes to host memory when it loses its place, and comes
// back from there. In-place operators count their writes in a tensor's version. Those through
// data(), pointers and BatchNorm do not, so on the CPU buffers are hashed too, and the start of
// each parameter: all of it would double the cost of a switch. A Pipeline marks what the operators
// that it sees write to.
uint64_t Placement::fingerprint(const Region& region) const {
  uint64_t sum = 0;
  for (const Region::Part& part : region.parts)
    sum += part.tensor.is_inference() ? 0 : part.tensor._version();
  if (!pool_.route.is_direct()) return sum;
  constexpr int64_t kSampleBytes = 256;
  const int64_t bytes = std::ranges::all_of(region.parts, &Region::Part::is_parameter)
                            ? std::min(region.bytes, kSampleBytes)
                            : region.bytes;
  sum += std::stoull(checksum({address_of(region), static_cast<size_t>(bytes)}), nullptr, 16);
  return sum;
}

void Placement::keep_writes(const PooledModel& model, Region& region) const {
  const std::optional<uint64_t> mark = std::exchange(region.mark, std::nullopt);
  const bool is_dirty = std::exchange(region.is_dirty, false);
  if (!mark || region.has_left() ||
      (region.mapped != nullptr && model.weights->source_has_changed()) ||
      (!is_dirty && mark == fingerprint(region)))
    return;
  const NoInterception hidden;
  const c10::InferenceMode plain(false);
  const c10::DeviceGuard for_pinning(pool_.options.device);
  if (!region.host.defined())
    region.host =
        at::empty({region.bytes}, at::dtype(at::kByte).pinned_memory(!pool_.route.is_direct()));
  wait_on_host(pool_.route.after_copies());
  pool_.route.compute_waits_for(model.last_compute);
  region.host.copy_(region.copy.defined() ? region.copy
                    : region.mapped != nullptr
                        ? at::from_blob(region.mapped, {region.bytes}, at::kByte)
                        : pool_.arena.bytes(region.offset, region.bytes));
  region.verified = region.is_private = true;
}

void Placement::unplace(PooledModel& model, Region& region) {
  keep_writes(model, region);
  unbind(model, region);
  if (region.mapped != nullptr) discard_pages(std::exchange(region.mapped, nullptr), region.bytes);
  const int64_t offset = region.offset;
  pool_.allocations.leave(region);
  if (pool_.hooks.poison && pool_.route.is_direct() && !region.allocation->is_resident())
    std::memset(pool_.arena.address(offset), 0xff, region.room());
  if (std::exchange(region.copy, {}).defined()) region.is_private = true;
  if (region.is_private) region.allocation = std::make_shared<Allocation>();
  region.arrival = nullptr;
  --model.placed;
}

void Placement::bind(Region& region) const {
  if (std::exchange(region.bound, true) || region.has_left()) return;
  make_present(region.storage, address_of(region));
  copy_on_write(region);
  if (!region.mark) region.mark = fingerprint(region);
}

void Placement::unplace_all(PooledModel& model, PoolLock& lock) {
  pool_.transfers.cancel(model, lock);
  pool_.route.copies_wait_for(model.last_compute);
  for (Region* region : model.weights->order()) {
    if (region->is_placed()) unplace(model, *region);
  }
  model.maps_files = false;
  model.weights->has_copies = false;
}

}  // namespace torchrig::detail
