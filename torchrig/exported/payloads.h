#pragma once

#include "torchrig/io/pt2_archive.h"
#include "torchrig/io/tensor_file.h"

namespace torchrig::detail {

/// The tensors of these payloads, in memory of their own, with the strides and the sharing that
/// they had. A tie is one tensor twice. Without `with_values` they are on the meta device.
std::vector<at::Tensor> read_payloads(const std::vector<const Pt2Archive::Payload*>& payloads,
                                      bool with_values, const Pt2Archive& archive);

/// Writes the archive again, with these values for the payloads that they name.
void write_payloads(const Pt2Archive& archive, const NamedTensors& values,
                    const ValuesOf& values_of, const std::filesystem::path& path);

}  // namespace torchrig::detail
