#include "torchrig/pool/arena.h"

#include <ATen/ATen.h>

#include "torchrig/io/pack_format.h"

namespace torchrig::detail {

Arena::Arena(at::Device device, int64_t capacity)
    : free_bytes_(capacity / kBlockBytes * kBlockBytes) {
  if (free_bytes_ <= 0)
    fail("PoolOptions::capacity_bytes is ", capacity, ". Give the pool at least 512.");
  const c10::InferenceMode plain(false);
  if (device.is_cpu()) {
    mapping_ = std::make_unique<Mapping>(free_bytes_, MAP_PRIVATE | MAP_ANONYMOUS);
    // Huge pages make direct reads, and the first touch, several times cheaper.
    ::madvise(mapping_->data(), mapping_->size(), MADV_HUGEPAGE);
    memory_ = at::from_blob(mapping_->data(), {free_bytes_}, at::kByte);
  } else {
    memory_ = at::empty({free_bytes_}, at::dtype(at::kByte).device(device));
  }
  base_ = static_cast<std::byte*>(memory_.data_ptr());
  holes_.emplace(0, free_bytes_);
}

std::optional<int64_t> Arena::allocate(int64_t bytes) {
  const auto hole =
      std::ranges::find_if(holes_, [&](const auto& entry) { return entry.second >= bytes; });
  if (hole == holes_.end()) return std::nullopt;
  const auto [offset, size] = *hole;
  holes_.erase(hole);
  if (size > bytes) holes_.emplace(offset + bytes, size - bytes);
  free_bytes_ -= bytes;
  return offset;
}

void Arena::free(int64_t offset, int64_t bytes) {
  free_bytes_ += bytes;
  if (const auto after = holes_.extract(offset + bytes)) bytes += after.mapped();
  const auto hole = holes_.emplace(offset, bytes).first;
  if (hole == holes_.begin()) return;
  if (const auto before = std::prev(hole); before->first + before->second == offset) {
    before->second += bytes;
    holes_.erase(hole);
  }
}

void Arena::discard(int64_t offset, int64_t bytes) const {
  if (mapping_) discard_pages(address(offset), bytes);
}

int64_t Arena::largest_hole() const {
  int64_t largest = 0;
  for (const auto& hole : holes_) largest = std::max(largest, hole.second);
  return largest;
}

void discard_pages(std::byte* start, int64_t bytes) {
  const int64_t page = ::sysconf(_SC_PAGESIZE);
  const auto address = reinterpret_cast<intptr_t>(start);
  const int64_t lead = round_up<int64_t>(address, page) - address;
  if (bytes - lead >= page) ::madvise(start + lead, (bytes - lead) / page * page, MADV_DONTNEED);
}

}  // namespace torchrig::detail
