#pragma once

#include <functional>
#include <memory>

#include <torch/csrc/autograd/saved_variable_hooks.h>

#include "torchrig/core/scope.h"

namespace torchrig::detail {

/// Python's saved_tensors_hooks. Until the scope ends, each tensor that autograd saves on this
/// thread goes to hooks from `make`. Only the innermost scope applies.
class SavedTensorScope : Immovable {
 public:
  using Make = std::function<std::unique_ptr<torch::autograd::SavedVariableHooks>()>;

  [[nodiscard]] explicit SavedTensorScope(Make make);
  ~SavedTensorScope();

 private:
  Make make_;
  const Make* outer_;
};

using SavedTensorHooks = std::unique_ptr<torch::autograd::SavedVariableHooks>;

/// From now on, on all threads, the hooks for each saved tensor pass through `wrap`. It is given
/// null where there are none, and may return that. The process has one such function.
void wrap_saved_tensor_hooks(SavedTensorHooks (*wrap)(SavedTensorHooks));

}  // namespace torchrig::detail
