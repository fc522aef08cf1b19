#pragma once

#include <string>

#include <ATen/core/ivalue.h>

namespace torchrig::detail {

/// What load_object() gives, as a capsule, for a Python value that no IValue can hold.
struct OpaqueValue : torch::CustomClassHolder {
  /// Null for any other value.
  static const OpaqueValue* in(const c10::IValue& value) {
    return value.isCapsule() ? dynamic_cast<const OpaqueValue*>(value.toCapsule().get()) : nullptr;
  }

  /// Its place in its file, and what it is.
  std::string description;
  /// If it is an integer, its bytes as a pickle has them. Only such a value can be saved again.
  std::string integer;
};

}  // namespace torchrig::detail
