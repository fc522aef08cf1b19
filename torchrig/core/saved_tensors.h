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

}  // namespace torchrig::detail
