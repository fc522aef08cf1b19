#pragma once

#include <memory>

#include <ATen/core/ivalue.h>

#include "torchrig/core/scope.h"

namespace torchrig::detail {

/// The levels of vmap and jvp that one run of a graph is in. It belongs to the thread of that run,
/// and leaves them all when it ends.
class Transforms : Immovable {
 public:
  ~Transforms() {
    while (!levels_.empty()) levels_.pop_back();
  }

  /// Whether it has the function of this name from torch._functorch.predispatch.
  static bool has(std::string_view name);

  /// Replaces a function's name and its arguments with its results.
  void call(std::vector<c10::IValue>& stack);

 private:
  std::vector<std::shared_ptr<void>> levels_;
};

}  // namespace torchrig::detail
