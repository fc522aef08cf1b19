#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "torchrig/graph/numbers.h"

namespace torchrig::detail {

/// Arithmetic on sizes, in Python's syntax. An archive has two dialects of it: SymPy's for sizes,
/// `Mul(Integer(2), Symbol('s0', integer=True))`, and plain Python for the conditions on inputs,
/// `L['x'].size()[0] % 4 == 0`. Only the functions in numbers.h can be called.
class Expression {
 public:
  /// Gives the index of a variable, or throws Error. The two above are {"Symbol", "s0"} and
  /// {"L", "x", "size", "0"}.
  using Resolve = std::function<size_t(const std::vector<std::string>& path)>;

  /// Throws Error for what is outside that language, or past its limits.
  static Expression parse(std::string_view text, const Resolve& resolve);

  explicit Expression(c10::IValue number) : number_(std::move(number)) {}

  /// Its index, if it is nothing but a variable.
  std::optional<size_t> variable() const { return variable_; }
  /// Null unless it is a call, as `a + b` is too.
  const NumberFunction* function() const { return function_; }
  const std::vector<Expression>& arguments() const { return arguments_; }
  /// All that it has, with repeats.
  std::vector<size_t> variables() const;
  c10::IValue evaluate(std::span<const c10::IValue> variables) const;
  std::string text(const std::vector<std::string>& variable_names) const;

 private:
  friend class ExpressionParser;

  c10::IValue number_;
  std::optional<size_t> variable_;
  std::string name_;
  const NumberFunction* function_ = nullptr;
  std::vector<Expression> arguments_;
};

}  // namespace torchrig::detail
