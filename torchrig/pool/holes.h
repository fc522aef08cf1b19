#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>

namespace torchrig::detail {

/// The free ranges of some memory, handed out lowest address first. It has no lock of its own.
class Holes {
 public:
  std::optional<int64_t> take(int64_t bytes) {
    const auto hole =
        std::ranges::find_if(sizes_, [&](const auto& entry) { return entry.second >= bytes; });
    if (hole == sizes_.end()) return std::nullopt;
    const auto [offset, size] = *hole;
    sizes_.erase(hole);
    if (size > bytes) sizes_.emplace(offset + bytes, size - bytes);
    total_ -= bytes;
    return offset;
  }

  void add(int64_t offset, int64_t bytes) {
    total_ += bytes;
    if (const auto after = sizes_.extract(offset + bytes)) bytes += after.mapped();
    const auto hole = sizes_.emplace(offset, bytes).first;
    if (hole == sizes_.begin()) return;
    if (const auto before = std::prev(hole); before->first + before->second == offset) {
      before->second += bytes;
      sizes_.erase(hole);
    }
  }

  int64_t total() const { return total_; }
  int64_t largest() const {
    int64_t largest = 0;
    for (const auto& hole : sizes_) largest = std::max(largest, hole.second);
    return largest;
  }

 private:
  std::map<int64_t, int64_t> sizes_;  // By offset.
  int64_t total_ = 0;
};

}  // namespace torchrig::detail
