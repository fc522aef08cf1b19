#pragma once

#include <deque>

#include "torchrig/core/intercept.h"
#include "torchrig/core/ownership.h"

namespace torchrig::detail {

/// While it lives, an operator that would write to one of these tensors is an error, on any thread.
/// So is one that writes to a view that is taken later. They have the dispatch key of interception
/// for that, which NoInterception hides. A write through a pointer cannot be seen.
class FrozenWeights : Immovable {
 public:
  explicit FrozenWeights(const std::vector<std::pair<std::string, at::Tensor>>& named);
  ~FrozenWeights();

 private:
  std::deque<Ownership> records_;
};

bool is_frozen(const at::Tensor& tensor);
void require_unfrozen(const at::Tensor& tensor);
/// For the tensors that the call would change.
void require_unfrozen(const OperatorCall& call);

}  // namespace torchrig::detail
