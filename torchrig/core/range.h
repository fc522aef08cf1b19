#pragma once

#include <cstdint>

namespace torchrig::detail {

/// The indices from `begin` on, and before `end`.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
};

}  // namespace torchrig::detail
