#include "torchrig/core/frozen.h"

#include <atomic>

#include <ATen/core/dispatch/Dispatcher.h>

#include "torchrig/core/text.h"

namespace torchrig::detail {
namespace {

struct FrozenRecord {
  std::string name;
};

std::atomic<int> frozen_modules = 0;

}  // namespace

FrozenWeights::FrozenWeights(const std::vector<std::pair<std::string, at::Tensor>>& named) {
  for (const auto& [name, tensor] : named) {
    if (!tensor.has_storage()) continue;
    records_.emplace_back(tensor.storage(), FrozenRecord{name});
    intercept_always(tensor, true);
  }
  ++frozen_modules;
}

// The tensors lose their key in their next operator.
FrozenWeights::~FrozenWeights() {
  --frozen_modules;
}

bool is_frozen(const at::Tensor& tensor) {
  return frozen_modules > 0 && Ownership::find<FrozenRecord>(tensor);
}

void require_unfrozen(const at::Tensor& tensor) {
  if (const auto record = Ownership::find<FrozenRecord>(tensor)) {
    fail(quote(record->name),
         " is frozen, and cannot change. Load, move and train a program before freeze(), or leave "
         "it unfrozen. In a pool, use replace().");
  }
}

void require_unfrozen(const OperatorCall& call) {
  if (frozen_modules == 0) return;
  // Tensor::set_data() asks this first, and Module::to() uses that.
  if (call.schema().name() == "aten::_has_compatible_shallow_copy_type") {
    const at::Tensor& target = call.arguments()[0].toTensor();
    if (!target.is_same(call.arguments()[1].toTensor())) require_unfrozen(target);
  }
  for (const at::Tensor& tensor : tensors_written_by(call)) require_unfrozen(tensor);
}

}  // namespace torchrig::detail
