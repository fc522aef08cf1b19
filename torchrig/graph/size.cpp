#include "torchrig/graph/size.h"

#include <algorithm>
#include <numeric>

#include "torchrig/core/text.h"
#include "torchrig/graph/expression.h"

namespace torchrig::detail {
namespace {

constexpr size_t kMostSizeTerms = 64;
constexpr size_t kLongestSizeText = 4000;

}  // namespace

// A symbol has no function, and nor has a float.
struct Size::Factor {
  std::string text;
  std::string_view function = {};
  std::vector<Size> arguments = {};

  bool operator==(const Factor& other) const { return text == other.text; }
  std::strong_ordering operator<=>(const Factor& other) const { return text <=> other.text; }
};

// Without terms it is unknown.
struct Size::Sum {
  Terms terms;
  std::string text;
};

Size Size::symbol(const std::string& name) {
  return of({{{Factor{name}}, 1}});
}

Size Size::unknown() {
  static const auto nothing = std::make_shared<const Sum>(Sum{{}, "?"});
  Size size;
  size.sum_ = nothing;
  return size;
}

Size Size::parse(std::string_view text) {
  std::vector<std::string> symbols;
  try {
    const Expression expression = Expression::parse(text, [&](const auto& path) {
      symbols.push_back(path.back());
      return symbols.size() - 1;
    });
    return of(expression, symbols);
  } catch (const Error&) {
    return unknown();
  }
}

Size Size::of(Terms terms) {
  std::erase_if(terms, [](const auto& term) { return term.second == 0; });
  if (terms.empty()) return 0;
  if (terms.size() == 1 && terms.contains({})) return terms.begin()->second;
  std::string text;
  const auto append = [&](const auto& term) {
    const auto& [factors, coefficient] = term;
    std::string product = std::to_string(coefficient).substr(coefficient < 0 ? 1 : 0);
    if (product == "1" && !factors.empty()) product.clear();
    for (const Factor& factor : factors) product += (product.empty() ? "" : " * ") + factor.text;
    const char* sign = coefficient < 0 ? (text.empty() ? "-" : " - ") : text.empty() ? "" : " + ";
    text += sign + product;
  };
  const auto first_product = terms.upper_bound({});
  std::for_each(first_product, terms.end(), append);
  std::for_each(terms.begin(), first_product, append);
  if (terms.size() > kMostSizeTerms || text.size() > kLongestSizeText) return unknown();
  Size size;
  size.sum_ = std::make_shared<const Sum>(Sum{std::move(terms), std::move(text)});
  return size;
}

Size Size::of(const Expression& expression, const std::vector<std::string>& symbols) {
  if (const auto variable = expression.variable()) return symbol(symbols[*variable]);
  if (expression.function() == nullptr) {
    const c10::IValue number = expression.evaluate({});
    return number.isInt() ? Size(number.toInt()) : symbol(concat(number));
  }
  std::vector<Size> arguments;
  for (const Expression& argument : expression.arguments())
    arguments.push_back(of(argument, symbols));
  return call(expression.function()->name, std::move(arguments));
}

Size Size::call(std::string_view function, std::vector<Size> arguments) {
  if (std::ranges::any_of(arguments, &Size::is_unknown)) return unknown();
  const Size& a = arguments.front();
  const Size& b = arguments.back();
  if (function == "pos") return a;
  if (function == "neg") return a * -1;
  if (function == "sub") return a + (b * -1);
  if (function == "add") return std::accumulate(arguments.begin(), arguments.end(), Size(0));
  if (function == "mul")
    return std::accumulate(arguments.begin(), arguments.end(), Size(1), std::multiplies());
  if (const int64_t power = b.number().value_or(0); function == "pow" && power > 0 && power < 9)
    return call("mul", std::vector(power, a));
  if (const auto quotient = a.over(b); quotient && (function == "floordiv" || function == "mod"))
    return function == "mod" ? 0 : *quotient;
  if (function == "max" || function == "min") {
    std::ranges::sort(arguments, {}, &Size::text);
    arguments.erase(std::ranges::unique(arguments).begin(), arguments.end());
    if (arguments.size() == 1) return arguments[0];
  }
  std::vector<std::string> texts;
  std::ranges::transform(arguments, std::back_inserter(texts), &Size::text);
  return of({{{Factor{concat(function, '(', comma_list(texts), ')'), function, arguments}}, 1}});
}

Size::Terms Size::terms() const {
  return sum_ ? sum_->terms : Terms{{{}, number_}};
}

bool Size::is_unknown() const {
  return sum_ && sum_->terms.empty();
}

bool Size::is_symbol() const {
  if (!sum_ || sum_->terms.size() != 1) return false;
  const Factor& factor = sum_->terms.begin()->first.at(0);
  return factor.function.empty() && factor.text == sum_->text;
}

bool Size::depends_on(const Size& symbol) const {
  if (!sum_ || is_unknown()) return is_unknown();
  const auto has_it = [&](const Factor& factor) {
    return factor.text == symbol.text() ||
           std::ranges::any_of(factor.arguments,
                               [&](const Size& argument) { return argument.depends_on(symbol); });
  };
  return std::ranges::any_of(
      sum_->terms, [&](const auto& term) { return std::ranges::any_of(term.first, has_it); });
}

std::string Size::text() const {
  return sum_ ? sum_->text : std::to_string(number_);
}

Size Size::operator+(const Size& other) const {
  if (is_unknown() || other.is_unknown()) return unknown();
  Terms sum = terms();
  for (const auto& [factors, coefficient] : other.terms()) {
    if (int64_t& total = sum[factors]; __builtin_add_overflow(total, coefficient, &total))
      return unknown();
  }
  return of(std::move(sum));
}

Size Size::operator*(const Size& other) const {
  if (is_unknown() || other.is_unknown()) return unknown();
  Terms product;
  const Terms others = other.terms();
  for (const auto& [left, a] : terms()) {
    for (const auto& [right, b] : others) {
      std::vector<Factor> factors;
      std::ranges::merge(left, right, std::back_inserter(factors));
      int64_t coefficient = 0;
      if (int64_t& total = product[factors]; __builtin_mul_overflow(a, b, &coefficient) ||
                                             __builtin_add_overflow(total, coefficient, &total))
        return unknown();
    }
  }
  return of(std::move(product));
}

std::optional<Size> Size::over(const Size& other) const {
  const Terms divisors = other.terms();
  if (is_unknown() || divisors.size() != 1 || divisors.begin()->second <= 0) return std::nullopt;
  const auto& [divisor, number] = *divisors.begin();
  Terms quotient;
  for (const auto& [factors, coefficient] : terms()) {
    if (coefficient % number != 0 || !std::ranges::includes(factors, divisor)) return std::nullopt;
    std::vector<Factor> rest;
    std::ranges::set_difference(factors, divisor, std::back_inserter(rest));
    quotient[rest] = coefficient / number;
  }
  return of(std::move(quotient));
}

Size Size::with(const std::map<std::string, Size>& replacements) const {
  if (!sum_ || is_unknown() || replacements.empty()) return *this;
  Size sum = 0;
  for (const auto& [factors, coefficient] : sum_->terms) {
    Size product = coefficient;
    for (const Factor& factor : factors) {
      std::vector<Size> arguments;
      arguments.reserve(factor.arguments.size());
      for (const Size& argument : factor.arguments)
        arguments.push_back(argument.with(replacements));
      const auto found = replacements.find(factor.text);
      product = product * (found != replacements.end() ? found->second
                           : factor.function.empty()   ? symbol(factor.text)
                                                       : call(factor.function, arguments));
    }
    sum = sum + product;
  }
  return sum;
}

bool Size::operator==(const Size& other) const {
  if (!sum_ || !other.sum_) return !sum_ && !other.sum_ && number_ == other.number_;
  return !is_unknown() && sum_->text == other.sum_->text;
}

Shape contiguous_strides(const Shape& sizes) {
  Shape strides(sizes.size());
  for (size_t d = sizes.size(); d-- > 1;) strides[d - 1] = strides[d] * sizes[d];
  return strides;
}

}  // namespace torchrig::detail
