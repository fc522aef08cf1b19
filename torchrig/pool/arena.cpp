#include "torchrig/pool/arena.h"

#include <ATen/ATen.h>

#include "torchrig/io/pack_format.h"

namespace torchrig::detail {

Arena::Arena(at::Device device, int64_t capacity, bool is_shared) {
  const int64_t size = capacity / kBlockBytes * kBlockBytes;
  if (size <= 0) fail("PoolOptions::capacity_bytes is ", capacity, ". Give the pool at least 512.");
  const c10::InferenceMode plain(false);
  if (device.is_cpu()) {
    if (is_shared) file_ = memory_file("torchrig-arena", size);
    mapping_ = std::make_unique<Mapping>(size, is_shared ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS,
                                         file_.get());
    // Huge pages make direct reads, and the first touch, several times cheaper.
    ::madvise(mapping_->data(), mapping_->size(), MADV_HUGEPAGE);
    memory_ = at::from_blob(mapping_->data(), {size}, at::kByte);
  } else {
    memory_ = at::empty({size}, at::dtype(at::kByte).device(device));
  }
  base_ = static_cast<std::byte*>(memory_.data_ptr());
  free_list_.add(0, size);
}

void Arena::discard(int64_t offset, int64_t bytes) const {
  if (mapping_) discard_pages(address(offset), bytes);
}

void discard_pages(std::byte* start, int64_t bytes) {
  const int64_t page = ::sysconf(_SC_PAGESIZE);
  const auto address = reinterpret_cast<intptr_t>(start);
  const int64_t lead = round_up<int64_t>(address, page) - address;
  if (bytes - lead >= page) ::madvise(start + lead, (bytes - lead) / page * page, MADV_DONTNEED);
}

}  // namespace torchrig::detail
