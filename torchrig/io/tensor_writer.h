#pragma once

#include "torchrig/io/stored_tensor.h"
#include "torchrig/io/tensor_file.h"

namespace torchrig::detail {

/// As save_tensors(). It asks `values_of` once for each dense tensor, and holds one at a time.
void write_tensors(const NamedTensors& tensors, const std::filesystem::path& path,
                   const Metadata& metadata, const WriteOptions& options,
                   const ValuesOf& values_of);

/// The same for all that a file has.
void copy_tensors(const TensorFile& file, const std::filesystem::path& path,
                  const Metadata& metadata, const WriteOptions& options);

}  // namespace torchrig::detail
