#pragma once

#include <unordered_set>

#include "torchrig/server/scheduling/served_model.h"

namespace torchrig::detail {

/// The storages that outlive a model's calls, and so are its state if it writes to them. Any
/// threads may call it at once.
class WriteWatch {
 public:
  /// Is told of each of the model's own tensors just before an operator writes to it.
  using BeforeWrite = std::function<void(const at::Tensor&)>;

  explicit WriteWatch(at::TensorList persistent = {});

  /// Without `before_write`, a call that would write to the model is stopped before it does, and
  /// throws WritesToItself. No output is one of the model's own tensors.
  TensorsByName run(const std::function<TensorsByName()>& call,
                    const BeforeWrite& before_write) const;

  /// For a call that was not watched.
  TensorsByName with_copies_of_own(TensorsByName outputs) const;

 private:
  std::unordered_set<const void*> storages_;
};

}  // namespace torchrig::detail
