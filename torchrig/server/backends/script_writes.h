#pragma once

#include "torchrig/module/module_view.h"

namespace torchrig::detail {

/// Whether it is TorchScript whose method may assign to an attribute, or change a list, a dict
/// or an object that is in one. Writes to tensors are seen as they happen, by a WriteWatch.
bool changes_attributes(const ModuleView& module, const std::string& method = "forward");

}  // namespace torchrig::detail
