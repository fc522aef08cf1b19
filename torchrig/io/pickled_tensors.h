#pragma once

#include "torchrig/io/python_values.h"
#include "torchrig/io/torch_archive.h"

namespace torchrig::detail {

/// A tensor in a pickle, in any of the forms that PyTorch and NumPy have given one.
struct PickledTensor {
  /// Empty if it cannot be read. `obstacle` then says what it is, and the cure.
  std::optional<StoredTensor> stored = {};
  std::string obstacle = {};
  bool was_quantized = false;
  /// The state that a subclass or a parameter has beside its values, if any.
  const PickleValue* attributes = nullptr;
};

/// Recognises the tensors among an archive's values. It reads none of their data.
class PickledTensors {
 public:
  explicit PickledTensors(TorchArchive& archive) : archive_(archive) {}

  std::optional<PickledTensor> find(const PickleValue& value, const std::string& name);

 private:
  std::optional<PickledTensor> rebuild(const PickleValue& callee, const PickleValue& arguments,
                                       const PickleValue* state, const std::string& name,
                                       int depth);
  std::optional<PickledTensor> find(const PickleValue& value, const std::string& name, int depth);
  PickledTensor wrapped(const PickleValue& value, const std::string& name, int depth);
  StoredTensor part(const PickleValue& value, const std::string& name, int depth);

  StoredTensor strided(const PickleItems& fields, const std::string& name,
                       const PickleValue* dtype = nullptr, const PickleValue* flags = nullptr);
  PickledTensor sparse(const PickleItems& fields, const std::string& name, int depth);
  PickledTensor quantized(const PickleItems& fields, const std::string& name, int depth);
  at::ScalarType dtype_of(const PickleValue& dtype, const std::string& name) const;

  TorchArchive& archive_;
  // Those whose values are computed, so that two names for one stay tied.
  std::unordered_map<const PickleValue*, PickledTensor> computed_;
};

}  // namespace torchrig::detail
