#pragma once

#include <functional>

#include <ATen/core/ivalue.h>

#include "torchrig/checkpoint/shards.h"

// Nested values as JSON beside a file of tensors. What JSON lacks, or holds badly, is an object
// with a key that starts with $. docs/checkpoints.md lists them.
namespace torchrig::detail {

/// Whether a dict's keys come back in their order, or sorted.
enum class KeyOrder : uint8_t { kAny, kKept };

Json encode_number(double number);
double decode_number(const Json& json);

/// Adds the value's tensors to `tensors`, named by their paths from `path` on.
Json encode_value(const c10::IValue& value, const std::string& path, NamedTensors& tensors,
                  KeyOrder order = KeyOrder::kAny, OwnShards* shards = nullptr);

c10::IValue decode_value(const Json& json, const NamedTensors& tensors,
                         SavedShards* shards = nullptr);

/// The value with each tensor in it replaced, first to last. None counts as an undefined tensor,
/// as that is saved, and stays if the replacement is undefined too.
c10::IValue map_tensors(const c10::IValue& value,
                        const std::function<at::Tensor(const at::Tensor&)>& replace);

/// A short text that is the same for values with the same bits.
std::string fingerprint(const c10::IValue& value, const std::string& path);

}  // namespace torchrig::detail
