#pragma once

#include <ATen/core/ivalue.h>

#include "torchrig/io/json.h"
#include "torchrig/io/tensor_file.h"

// Nested values as JSON beside a file of tensors. What JSON lacks is an object with one key:
// {"$tensor": name}, {"$tuple": [...]}, {"$float": "inf"} and {"$numbered": {"0": ...}}.
namespace torchrig::detail {

/// Adds the value's tensors to `tensors`, named by their paths from `path` on.
Json encode_value(const c10::IValue& value, const std::string& path, NamedTensors& tensors);

c10::IValue decode_value(const Json& json, const NamedTensors& tensors);

}  // namespace torchrig::detail
