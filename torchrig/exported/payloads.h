#pragma once

#include "torchrig/io/file.h"
#include "torchrig/io/pt2_programs.h"
#include "torchrig/io/tensor_file.h"

namespace torchrig::detail {

/// The tensors of these payloads, in memory of their own, with the strides and the sharing that
/// they had. A tie is one tensor twice. Without `with_values` they are on the meta device.
std::vector<at::Tensor> read_payloads(const std::vector<const Pt2Archive::Payload*>& payloads,
                                      bool with_values, const Pt2Archive& archive);

/// Writes the programs' file again, or with `is_folder` their files into that folder, with these
/// values for the payloads that they name.
void write_programs(const std::vector<NamedProgram>& programs, bool is_folder,
                    const NamedTensors& values, const ValuesOf& values_of,
                    const std::filesystem::path& path);

/// Has `write` fill one file, or a folder with a file for each program. None replaces an old file
/// until all are whole.
void write_files_like(std::span<const NamedProgram> programs, bool is_folder,
                      const std::filesystem::path& path,
                      c10::function_ref<void(std::span<const NamedProgram>, AtomicFile&)> write);

}  // namespace torchrig::detail
