#pragma once

#include <span>
#include <string_view>

#include <ATen/core/ivalue.h>

namespace torchrig::detail {

/// A function of ints, floats and bools, with Python's results. It throws Error where Python would
/// raise, and where an int passes 64 bits.
struct NumberFunction {
  size_t least_arguments;
  size_t most_arguments;
  c10::IValue (*call)(std::span<const c10::IValue>);
  /// The same whichever of its names it was found by.
  std::string_view name = {};

  bool takes(size_t count) const { return count >= least_arguments && count <= most_arguments; }
};

/// By its name in Python, PyTorch or SymPy, such as "_operator.mul", "torch.sym_max" or "FloorDiv".
/// Null if there is none.
const NumberFunction* find_number_function(std::string_view name);

/// Python's bool() of a number, or of a tensor with one element.
bool is_true(const c10::IValue& value);

}  // namespace torchrig::detail
