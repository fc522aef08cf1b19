#pragma once

#include <functional>

#include "torchrig/io/stored_tensor.h"

namespace torchrig::detail {

/// What a header says of one tensor. A list that is missing, or has anything but numbers from 0 to
/// INT64_MAX, is empty here.
struct HeaderEntry {
  std::string name;
  std::string dtype;
  std::optional<Dimensions> shape;
  std::optional<Dimensions> offsets;
};

/// Parses the `length` bytes of a safetensors file's header as they stream by, since a header may
/// list millions of tensors. Returns its metadata.
std::map<std::string, std::string> parse_safetensors_header(
    const InputFile& file, uint64_t length, const std::function<void(HeaderEntry&)>& take);

}  // namespace torchrig::detail
