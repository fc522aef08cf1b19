#pragma once

#include "torchrig/server/server.h"

namespace torchrig::detail {

/// What the optional JSON file beside a model says.
struct Description {
  /// Throws Error, with the path, unless it is well formed.
  static Description read(const std::filesystem::path& path);

  std::optional<int64_t> max_batch;
  bool is_stateful = false;
  bool has_shared_state = false;
  std::optional<std::vector<ServedTensor>> inputs;
  std::optional<std::vector<ServedTensor>> outputs;
};

}  // namespace torchrig::detail
