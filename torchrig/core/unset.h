#pragma once

#include <memory>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "torchrig/core/scope.h"

// Note [Unset weights]
// A weight whose random fill SkipInit has dropped is unset until each of its elements is written.
// Its storage keeps its memory but is absent, so nothing can read that by any way. The tensor and
// its views have the dispatch key of interception, so their operators reach core/unset_guard in any
// scope and on any thread. That lets writes through, and turns a read into an error with a name.
namespace torchrig::detail {

struct UnsetWeight;

/// False, with no change, unless the tensor has memory and fills it. `like` gives it its name.
bool mark_unset(const at::Tensor& tensor, const at::Tensor& like = {});

/// Whether the process has any unset weight.
bool any_is_unset();

/// Whether any element of the tensor's storage is unset.
bool is_unset(const at::Tensor& tensor);

/// Whether any of the tensor's own elements is.
bool lacks_values(const at::Tensor& tensor);

/// Throws an Error of the kind Unset if so.
void require_values(const at::Tensor& tensor);

/// Gives a model's unset weights their names. The error for one then lists the others too.
void name_unset(const std::vector<std::pair<std::string, at::Tensor>>& named);

/// While it lives, the memory of those of these tensors that are unset can be reached.
class UnsetAccess : Immovable {
 public:
  [[nodiscard]] explicit UnsetAccess(at::TensorList tensors);
  ~UnsetAccess();

  /// Says that all elements of these have been written.
  void mark_written(at::TensorList tensors);

 private:
  std::vector<std::shared_ptr<UnsetWeight>> weights_;
};

}  // namespace torchrig::detail
