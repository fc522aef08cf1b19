#pragma once

#include <filesystem>

#include "torchrig/io/tensor_file.h"
#include "torchrig/module/module_view.h"
#include "torchrig/pool/plan.h"

#pragma GCC visibility push(default)
namespace torchrig {

/// Writes weights as a pack: a safetensors file with one block of bytes a group, aligned for direct
/// reads and checksummed. load() and ModelPool read it like any other file.
///
/// Tensors follow the plan's order and groups. Those that it does not name come last, in their own
/// order and grouped by layer.
void write_pack(const ModuleView& module, const std::filesystem::path& path,
                const LoadPlan& plan = {});
void write_pack(const TensorFile& file, const std::filesystem::path& path,
                const LoadPlan& plan = {});

}  // namespace torchrig
#pragma GCC visibility pop
