// See Note [Equal weights].

#include "torchrig/pool/blocks.h"

#include <algorithm>

#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>

#include "torchrig/core/intercept.h"
#include "torchrig/core/ownership.h"
#include "torchrig/core/storage.h"

namespace torchrig::detail {
namespace {

bool has_been_written(Block& block) {
  const std::scoped_lock lock(block.writing);
  return block.is_written;
}

void before_write_to(c10::StorageImpl* storage) {
  const std::optional<RegionRecord> record = Ownership::find<RegionRecord>(storage);
  if (!record) return;
  Region& region = *record->region;
  const std::scoped_lock lock(region.block->writing);
  if (region.copy.defined()) return;
  if (region.block->holders == 1) {
    region.block->is_written = true;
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

bool Blocks::join(Region& region) {
  Block& block = *region.block;
  if (!block.is_resident() || block.missing > 0) return false;
  const std::scoped_lock lock(block.writing);
  if (block.is_written) return false;
  ++block.holders;
  region.offset = block.offset;
  return true;
}

bool Blocks::allocate(Region& region) {
  region.offset = arena_.allocate(region.room()).value_or(-1);
  if (!region.is_placed()) return false;
  if (region.block->is_resident()) region.block = std::make_shared<Block>(region.block->sample);
  Block& block = *region.block;
  block.offset = region.offset;
  block.room = region.room();
  block.filler = &region;
  block.missing = block.holders = 1;
  block.is_written = false;
  if (block.sample) block.entry = resident_.emplace(*block.sample, region.block);
  return true;
}

void Blocks::leave(Region& region) {
  Block& block = *region.block;
  region.offset = -1;
  if (block.filler == &region) block.filler = nullptr;
  {
    const std::scoped_lock lock(block.writing);
    --block.holders;
  }
  free_if_unused(block);
}

void Blocks::free_if_unused(Block& block) {
  if (block.holders > 0 || block.readers > 0) return;
  arena_.free(std::exchange(block.offset, -1), block.room);
  if (block.sample) resident_.erase(block.entry);
}

std::vector<std::shared_ptr<Block>> Blocks::begin_reading(const Region& region) {
  constexpr size_t kMostCandidates = 8;
  const auto may_serve = [](Block& block) {
    return block.is_resident() && (block.missing == 0 || block.is_arriving()) &&
           !has_been_written(block);
  };
  std::vector<std::shared_ptr<Block>> found;
  const std::optional<Sample>& sample = region.block->sample;
  if (!sample) return found;
  if (may_serve(*region.block)) {
    if (region.block->missing > 0) found.push_back(region.block);
  } else {
    for (auto [next, end] = resident_.equal_range(*sample);
         next != end && found.size() < kMostCandidates; ++next) {
      const auto is_it = [&block = next->second](const auto& each) { return each.lock() == block; };
      if (may_serve(*next->second) && std::ranges::none_of(region.unequal, is_it))
        found.push_back(next->second);
    }
  }
  for (const auto& block : found) ++block->readers;
  return found;
}

void Blocks::end_reading(Block& block) {
  --block.readers;
  free_if_unused(block);
}

void copy_on_write(const Region& region) {
  if (region.block->sample && !region.copy.defined())
    refuse_writes(region.storage, &before_write_to);
}

}  // namespace torchrig::detail
