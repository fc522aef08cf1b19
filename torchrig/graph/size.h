#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace torchrig::detail {

class Expression;

/// A size, a stride or a number in a graph: a polynomial with whole coefficients. Its factors are
/// symbols, or calls that it does not look into, such as `floordiv(s0, 2)`. Sizes that compare
/// equal are equal for all inputs. Arithmetic that passes 64 bits or 64 terms gives unknown().
class Size {
 public:
  Size(int64_t number = 1) : number_(number) {}

  static Size symbol(const std::string& name);
  /// It may depend on any symbol, and equals nothing.
  static Size unknown();
  /// From SymPy's or Python's syntax. What cannot be read is unknown().
  static Size parse(std::string_view text);

  std::optional<int64_t> number() const { return sum_ ? std::nullopt : std::optional(number_); }
  bool is_symbol() const;
  bool is_unknown() const;
  bool depends_on(const Size& symbol) const;
  /// In Python's syntax: "4 * s0 - 3", or "?".
  std::string text() const;

  Size operator+(const Size& other) const;
  Size operator*(const Size& other) const;
  /// Empty unless `other` is one term, and divides each of this one's.
  std::optional<Size> over(const Size& other) const;
  /// With these sizes in place of the symbols of these names.
  Size with(const std::map<std::string, Size>& replacements) const;
  bool operator==(const Size& other) const;

 private:
  struct Factor;
  struct Sum;
  /// Each product of factors, in order, with its coefficient.
  using Terms = std::map<std::vector<Factor>, int64_t>;

  static Size of(Terms terms);
  static Size of(const Expression& expression, const std::vector<std::string>& symbols);
  static Size call(std::string_view function, std::vector<Size> arguments);
  Terms terms() const;

  int64_t number_;
  /// Null for a number.
  std::shared_ptr<const Sum> sum_;
};

using Shape = std::vector<Size>;

/// Of a tensor with that shape and no gaps, in row-major order.
Shape contiguous_strides(const Shape& sizes);

}  // namespace torchrig::detail
