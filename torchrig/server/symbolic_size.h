#pragma once

#include <optional>
#include <set>

#include "torchrig/io/json.h"

namespace torchrig::detail {

/// A size in an exported graph, as a number times SymPy's expressions, which it does not look into.
/// Sizes that compare equal are equal for all inputs.
struct SymbolicSize {
  int64_t number = 1;
  std::multiset<std::string> factors = {};

  /// From the archive's {"as_int": 3} or {"as_expr": ...}.
  static SymbolicSize of(const Json& size);

  SymbolicSize times(const SymbolicSize& other) const;
  /// Empty unless it is known to divide.
  std::optional<SymbolicSize> over(const SymbolicSize& other) const;
  bool operator==(const SymbolicSize&) const = default;
};

}  // namespace torchrig::detail
