#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <ATen/core/ivalue.h>

#pragma GCC visibility push(default)
namespace torchrig {

/// An input given by name: `net(tokens, rig::Named{"labels", labels})`.
struct Named {
  std::string name;
  c10::IValue value;
};

/// One dimension of an exported tensor.
struct ExportedSize {
  /// A number, a symbol, or arithmetic on symbols: "768", "s0", "2 * s0".
  std::string text;
  int64_t min = 0;
  int64_t max = INT64_MAX;

  bool is_dynamic() const { return min != max; }
};

/// A tensor or a number among an exported program's inputs or outputs.
struct ExportedValue {
  /// With dots where it is nested: "batch.tokens", "past.0".
  std::string name;
  bool is_tensor = true;
  /// For a number kLong, kDouble or kBool. Undefined for text and None, and in native code.
  at::ScalarType dtype = at::ScalarType::Undefined;
  /// An int that may vary has one entry, with its range.
  std::vector<ExportedSize> shape = {};
  /// Set if the export fixed it to this value. Such an input may be left out.
  std::optional<c10::IValue> fixed = {};

  /// Such as "int64 [s0 (0 to 64), 16]".
  std::string describe() const;
};

namespace detail {

/// One value for each of inputs(), without the nesting. The result is then a tuple with one for
/// each of outputs().
struct FlatInputs {
  std::vector<c10::IValue> values;
  /// If set, the inputs are checked, and nothing runs.
  bool only_checks = false;
  /// If set, it may put another tensor in the place of each weight, for this call alone.
  std::function<void(at::Tensor&)> substitute = {};
};

struct ExportedArguments {
  void add(FlatInputs values) { flat = std::move(values); }
  void add(c10::IValue value) { positional.push_back(std::move(value)); }
  void add(Named value) { named.push_back(std::move(value)); }
  void add(const std::vector<c10::IValue>& values) {
    positional.insert(positional.end(), values.begin(), values.end());
  }
  void add(const std::vector<Named>& values) {
    named.insert(named.end(), values.begin(), values.end());
  }

  std::vector<c10::IValue> positional;
  std::vector<Named> named;
  std::optional<FlatInputs> flat;
};

}  // namespace detail
}  // namespace torchrig
#pragma GCC visibility pop
