#include "torchrig/server/symbolic_size.h"

namespace torchrig::detail {

SymbolicSize SymbolicSize::of(const Json& size) {
  if (size.contains("as_int")) return {size.at("as_int").get<int64_t>()};
  constexpr std::string_view kProduct = "Mul(";
  constexpr std::string_view kInteger = "Integer(";
  const std::string text = size.at("as_expr").at("expr_str");
  SymbolicSize product;
  size_t start = text.starts_with(kProduct) ? kProduct.size() : 0;
  for (size_t at = start, depth = 0; at < text.size(); ++at) {
    if (text[at] == '(') ++depth;
    if (text[at] != ')' || depth == 0) continue;
    if (--depth > 0) continue;
    const std::string factor = text.substr(start, at + 1 - start);
    if (factor.starts_with(kInteger)) {
      product.number *= std::stoll(factor.substr(kInteger.size()));
    } else {
      product.factors.insert(factor);
    }
    start = at + std::string_view("), ").size();
  }
  if (start == 0) product.factors.insert(text);
  return product;
}

SymbolicSize SymbolicSize::times(const SymbolicSize& other) const {
  SymbolicSize product{number * other.number, factors};
  product.factors.insert(other.factors.begin(), other.factors.end());
  return product;
}

std::optional<SymbolicSize> SymbolicSize::over(const SymbolicSize& other) const {
  if (other.number == 0 || number % other.number != 0) return std::nullopt;
  SymbolicSize quotient{number / other.number, factors};
  for (const std::string& factor : other.factors) {
    if (quotient.factors.extract(factor).empty()) return std::nullopt;
  }
  return quotient;
}

}  // namespace torchrig::detail
