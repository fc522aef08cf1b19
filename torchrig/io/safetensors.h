#pragma once

#include <optional>

#include "torchrig/io/contents.h"
#include "torchrig/io/tensor_file.h"

namespace torchrig::detail {

Contents read_safetensors(const std::shared_ptr<const InputFile>& file);

/// The start of a file whose tensors follow in the given order, padded to a multiple of
/// `alignment`.
std::string safetensors_header(const std::vector<TensorInfo>& tensors, const Metadata& metadata,
                               size_t alignment = 64);

void write_safetensors(const NamedTensors& given, Metadata metadata, AtomicFile& file,
                       const ValuesOf& values_of = std::identity());

/// The dtype with this Python name, such as "float32", among those that files may hold.
std::optional<at::ScalarType> dtype_from_name(std::string_view name);

}  // namespace torchrig::detail
