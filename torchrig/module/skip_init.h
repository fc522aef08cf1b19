#pragma once

#include <memory>

#include "torchrig/core/scope.h"

#pragma GCC visibility push(default)
namespace torchrig {

/// Until the scope ends, this thread's random fills of tensors that require a gradient do nothing.
/// Modules built in it take no time and touch no memory for their weights, which are unset until
/// you load them or write to them. Using one before that is an error. Constants, buffers and
/// torch::randn() are as usual.
class SkipInit : detail::Immovable {
 public:
  [[nodiscard]] SkipInit();
  ~SkipInit();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace torchrig
#pragma GCC visibility pop
