#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "torchrig/module/module_view.h"

#pragma GCC visibility push(default)
namespace torchrig {

enum class Only : uint8_t { All, Trainable, Frozen };

/// The number of parameter elements. Each counts once, whether it is shared through one tensor,
/// one submodule or one piece of memory. It is trainable if any of its names requires a gradient.
int64_t count_parameters(const ModuleView& module, Only only = Only::All);

/// Each parameter tensor once, in the order of Python's parameters(). LibTorch's own method lists
/// a tied tensor once for each name, so that a stock optimizer would step it twice.
std::vector<at::Tensor> parameters(const ModuleView& module, Only only = Only::All);

/// The tree of modules as a table: shapes, dtypes, counts, bytes, and what is frozen, tied or
/// orphaned.
std::string summary(const ModuleView& module);

}  // namespace torchrig
#pragma GCC visibility pop
