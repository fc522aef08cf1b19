#pragma once

#include "torchrig/io/python_values.h"
#include "torchrig/io/stored_tensor.h"

namespace torchrig::detail {

/// The value of one of NumPy's numbers, if an IValue can hold it.
std::optional<c10::IValue> numpy_scalar(const PickleValue& value);

/// A pickled array of numbers.
struct NumpyArray {
  /// Empty if LibTorch has no such numbers.
  std::optional<at::ScalarType> dtype;
  bool is_big_endian = false;
  std::vector<int64_t> shape = {};
  /// Its dimensions, from the outermost in memory.
  std::vector<int64_t> order = {};
  PythonBytes data = {};

  static std::optional<NumpyArray> from(const PickleValue& value);

  /// `owner` keeps the pickle's bytes alive.
  StoredTensor stored(const std::string& name, const std::shared_ptr<const InputFile>& file,
                      const std::shared_ptr<void>& owner) const;
};

}  // namespace torchrig::detail
