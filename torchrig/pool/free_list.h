#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>

namespace torchrig::detail {

/// The free ranges of some memory, handed out lowest address first. It has no lock of its own.
class FreeList {
 public:
  std::optional<int64_t> take(int64_t bytes) {
    const auto range =
        std::ranges::find_if(sizes_, [&](const auto& entry) { return entry.second >= bytes; });
    if (range == sizes_.end()) return std::nullopt;
    const auto [offset, size] = *range;
    sizes_.erase(range);
    if (size > bytes) sizes_.emplace(offset + bytes, size - bytes);
    total_ -= bytes;
    return offset;
  }

  void add(int64_t offset, int64_t bytes) {
    total_ += bytes;
    if (const auto after = sizes_.extract(offset + bytes)) bytes += after.mapped();
    const auto range = sizes_.emplace(offset, bytes).first;
    if (range == sizes_.begin()) return;
    if (const auto before = std::prev(range); before->first + before->second == offset) {
      before->second += bytes;
      sizes_.erase(range);
    }
  }

  int64_t total() const { return total_; }
  int64_t largest() const {
    int64_t largest = 0;
    for (const auto& range : sizes_) largest = std::max(largest, range.second);
    return largest;
  }

 private:
  std::map<int64_t, int64_t> sizes_;  // By offset.
  int64_t total_ = 0;
};

}  // namespace torchrig::detail
