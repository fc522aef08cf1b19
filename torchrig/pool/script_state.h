#pragma once

#include "torchrig/module/tree.h"

// What a TorchScript module has beside its parameters and buffers.
namespace torchrig::detail {

/// Throws if weights of the module are constants of its code or packed, as after freezing or
/// quantizing. A pool could neither count nor evict those.
void require_registered_weights(const ModuleTree& tree, const std::string& name);

/// Its parameters and buffers, and the tensors among its other attributes and in its code.
std::vector<at::Tensor> persistent_tensors(const ModuleTree& tree);

}  // namespace torchrig::detail
