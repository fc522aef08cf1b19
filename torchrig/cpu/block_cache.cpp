#include "torchrig/cpu/block_cache.h"

#include <algorithm>

#include "torchrig/core/posix.h"

namespace torchrig::detail {
namespace {

constexpr int64_t kHugePage = 2 << 20;
constexpr int64_t kGapAllowance = 16 << 20;
constexpr size_t kLargestBlock = size_t{1} << 56;
constexpr std::chrono::seconds kLongestPeriod{10};
constexpr std::chrono::milliseconds kMeasureInterval{100};

void* pointer_to(uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(*-int-to-ptr)
}

}  // namespace

void* BlockCache::allocate(size_t bytes) {
  if (bytes > kLargestBlock) return nullptr;
  static const int64_t page = ::sysconf(_SC_PAGESIZE);
  const int64_t size = round_up(static_cast<int64_t>(bytes), page);
  if (by_size_.lower_bound({size, 0}) == by_size_.end() && !map_more(size)) return nullptr;
  const uintptr_t start = by_size_.lower_bound({size, 0})->second;
  take(start, size);
  in_use_.emplace(pointer_to(start), size);
  used_ += size;
  handed_out_ += size;
  note_use();
  return pointer_to(start);
}

void BlockCache::free(void* block) {
  const auto entry = in_use_.extract(block);
  keep(reinterpret_cast<uintptr_t>(block), entry.mapped());
  used_ -= entry.mapped();
  note_use();
}

bool BlockCache::map_more(int64_t bytes) {
  measure_room();
  shrink_to(most_to_keep(used_ + bytes));
  const int64_t size = round_up(bytes, kHugePage);
  const auto map = [&] {
    return ::mmap(nullptr, size + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS,
                  -1, 0);
  };
  void* mapped = map();
  if (mapped == MAP_FAILED) {
    release();
    mapped = map();
  }
  if (mapped == MAP_FAILED) return false;
  // Huge pages need aligned addresses, so more was mapped than stays.
  const auto low = reinterpret_cast<uintptr_t>(mapped);
  const uintptr_t start = (low / kHugePage + 1) * kHugePage;
  ::munmap(mapped, start - low);
  if (start < low + kHugePage) ::munmap(pointer_to(start + size), low + kHugePage - start);
  ::madvise(pointer_to(start), size, MADV_HUGEPAGE);
  keep(start, size);
  return true;
}

void BlockCache::keep(uintptr_t start, int64_t bytes) {
  kept_ += bytes;
  if (const auto after = by_address_.extract(start + bytes)) {
    by_size_.erase({after.mapped(), after.key()});
    bytes += after.mapped();
  }
  if (auto before = by_address_.lower_bound(start); before != by_address_.begin()) {
    if (--before; before->first + before->second == start) {
      by_size_.erase({before->second, before->first});
      start = before->first;
      bytes += before->second;
    }
  }
  by_address_[start] = bytes;
  by_size_.emplace(bytes, start);
}

// Takes a range out of the gap that it lies in.
void BlockCache::take(uintptr_t start, int64_t bytes) {
  const auto gap = by_address_.extract(std::prev(by_address_.upper_bound(start)));
  by_size_.erase({gap.mapped(), gap.key()});
  kept_ -= gap.mapped();
  const auto lead = static_cast<int64_t>(start - gap.key());
  if (lead > 0) keep(gap.key(), lead);
  if (lead + bytes < gap.mapped()) keep(start + bytes, gap.mapped() - lead - bytes);
}

// Gives up the end of the largest gap first, from the start of a huge page on where it can.
void BlockCache::shrink_to(int64_t bytes) {
  while (kept_ > bytes) {
    const auto [size, gap] = *by_size_.rbegin();
    const uintptr_t end = gap + size;
    const uintptr_t start =
        std::max(gap, (end - std::min(size, kept_ - bytes)) / kHugePage * kHugePage);
    if (::munmap(pointer_to(start), end - start) != 0) return;
    take(start, static_cast<int64_t>(end - start));
  }
}

void BlockCache::note_use() {
  present_ = {std::max(present_.peak, used_), std::min(present_.trough, used_)};
  const Clock::time_point now = Clock::now();
  if (handed_out_ > 8 * std::max(swing(), kGapAllowance / 2) ||
      now > period_start_ + kLongestPeriod) {
    previous_ = std::exchange(present_, {used_, used_});
    handed_out_ = 0;
    period_start_ = now;
    if (now > measured_ + kMeasureInterval) measure_room();
  }
  shrink_to(most_to_keep(used_));
}

void BlockCache::measure_room() {
  room_ = spare_() + used_ + kept_;
  measured_ = Clock::now();
}

int64_t BlockCache::swing() const {
  return std::max(present_.peak, previous_.peak) - std::min(present_.trough, previous_.trough);
}

int64_t BlockCache::most_to_keep(int64_t used) const {
  const int64_t peak = std::max({present_.peak, previous_.peak, used});
  return std::max<int64_t>(
      std::min(peak - used + (swing() / 2) + kGapAllowance, (room_ - used) / 4), 0);
}

}  // namespace torchrig::detail
