#include "torchrig/graph/numbers.h"

#include <cmath>
#include <numeric>
#include <unordered_map>

#include <ATen/core/Tensor.h>

#include "torchrig/core/text.h"

namespace torchrig::detail {
namespace {

using Number = c10::IValue;
using Numbers = std::span<const Number>;

double real(const Number& x) {
  return x.toScalar().toDouble();
}

int64_t whole(const Number& x) {
  return x.isBool() ? static_cast<int64_t>(x.toBool()) : x.toInt();
}

bool are_whole(const Number& a, const Number& b) {
  return !a.isDouble() && !b.isDouble();
}

[[noreturn]] void overflow() {
  fail("The program's arithmetic on sizes passes 64 bits.");
}

Number to_whole(double x) {
  if (!(std::abs(x) < 0x1p63)) overflow();
  return static_cast<int64_t>(x);
}

Number plus(const Number& a, const Number& b) {
  if (!are_whole(a, b)) return real(a) + real(b);
  int64_t result = 0;
  if (__builtin_add_overflow(whole(a), whole(b), &result)) overflow();
  return result;
}

Number times(const Number& a, const Number& b) {
  if (!are_whole(a, b)) return real(a) * real(b);
  int64_t result = 0;
  if (__builtin_mul_overflow(whole(a), whole(b), &result)) overflow();
  return result;
}

Number negative(const Number& x) {
  return times(x, -1);
}

Number minus(const Number& a, const Number& b) {
  return plus(a, negative(b));
}

Number true_quotient(const Number& a, const Number& b) {
  if (real(b) == 0) fail("The program's arithmetic on sizes divides by zero.");
  return real(a) / real(b);
}

Number floor_quotient(const Number& a, const Number& b) {
  const double quotient = real(true_quotient(a, b));
  if (!are_whole(a, b)) return std::floor(quotient);
  const int64_t x = whole(a);
  const int64_t y = whole(b);
  if (y == -1) return negative(a);
  return (x / y) - (x % y != 0 && (x < 0) != (y < 0) ? 1 : 0);
}

Number modulo(const Number& a, const Number& b) {
  return minus(a, times(floor_quotient(a, b), b));
}

Number power(const Number& a, const Number& b) {
  if (!are_whole(a, b) || whole(b) < 0) return std::pow(real(a), real(b));
  Number result = 1;
  Number square = whole(a);
  for (int64_t rest = whole(b); rest > 0; rest /= 2) {
    if (rest % 2 == 1) result = times(result, square);
    if (rest > 1) square = times(square, square);
  }
  return result;
}

std::partial_ordering order(const Number& a, const Number& b) {
  if (are_whole(a, b)) return whole(a) <=> whole(b);
  return real(a) <=> real(b);
}

Number larger(const Number& a, const Number& b) {
  const Number& chosen = std::is_lt(order(a, b)) ? b : a;
  return are_whole(a, b) ? chosen : Number(real(chosen));
}

Number smaller(const Number& a, const Number& b) {
  return negative(larger(negative(a), negative(b)));
}

template <typename Operation>
Number bitwise(const Number& a, const Number& b) {
  const int64_t result = Operation()(whole(a), whole(b));
  return a.isBool() && b.isBool() ? Number(result != 0) : Number(result);
}

template <bool (*Test)(std::partial_ordering)>
Number compare(const Number& a, const Number& b) {
  return Test(order(a, b));
}

template <Number (*Function)(const Number&)>
constexpr NumberFunction kUnary{1, 1, [](Numbers x) { return Function(x[0]); }};

template <Number (*Function)(const Number&, const Number&)>
constexpr NumberFunction kBinary{2, 2, [](Numbers x) { return Function(x[0], x[1]); }};

template <Number (*Function)(const Number&, const Number&)>
constexpr NumberFunction kFolding{
    1, SIZE_MAX, [](Numbers x) { return std::accumulate(x.begin() + 1, x.end(), x[0], Function); }};

template <double (*Round)(double)>
constexpr NumberFunction kRounding{
    1, 1, [](Numbers x) { return x[0].isDouble() ? to_whole(Round(real(x[0]))) : whole(x[0]); }};

template <double (*Function)(double)>
constexpr NumberFunction kReal{1, 1, [](Numbers x) { return Number(Function(real(x[0]))); }};

std::unordered_map<std::string_view, NumberFunction> number_functions() {
  const std::vector<std::pair<std::vector<std::string_view>, NumberFunction>> by_names{
      {{"add", "sum"}, kFolding<plus>},
      {{"mul"}, kFolding<times>},
      {{"max"}, kFolding<larger>},
      {{"min"}, kFolding<smaller>},
      {{"and_", "and"}, kFolding<bitwise<std::bit_and<>>>},
      {{"or_", "or"}, kFolding<bitwise<std::bit_or<>>>},
      {{"xor"}, kBinary<bitwise<std::bit_xor<>>>},
      {{"sub"}, kBinary<minus>},
      {{"neg"}, kUnary<negative>},
      {{"floordiv", "cleandiv"}, kBinary<floor_quotient>},
      {{"truediv", "inttruediv", "floattruediv", "rational"}, kBinary<true_quotient>},
      {{"mod", "pythonmod"}, kBinary<modulo>},
      {{"pow", "powbynatural", "floatpow"}, kBinary<power>},
      {{"eq"}, kBinary<compare<std::is_eq>>},
      {{"ne"}, kBinary<compare<std::is_neq>>},
      {{"lt"}, kBinary<compare<std::is_lt>>},
      {{"le"}, kBinary<compare<std::is_lteq>>},
      {{"gt"}, kBinary<compare<std::is_gt>>},
      {{"ge"}, kBinary<compare<std::is_gteq>>},
      {{"trunc", "int", "trunctoint"}, kRounding<::trunc>},
      {{"floor", "floortoint"}, kRounding<::floor>},
      {{"ceil", "ceiling", "ceiltoint"}, kRounding<::ceil>},
      {{"round", "roundtoint"}, kRounding<::nearbyint>},
      {{"sqrt", "opaqueunaryfn_sqrt"}, kReal<::sqrt>},
      {{"log2", "opaqueunaryfn_log2"}, kReal<::log2>},
      {{"float", "tofloat"}, {1, 1, [](Numbers x) { return Number(real(x[0])); }}},
      {{"pos", "integer", "identity"}, {1, 1, [](Numbers x) { return x[0]; }}},
      {{"abs"}, {1, 1, [](Numbers x) { return larger(x[0], negative(x[0])); }}},
      {{"not", "not_"}, {1, 1, [](Numbers x) { return Number(!is_true(x[0])); }}},
      {{"ite", "where"}, {3, 3, [](Numbers x) { return is_true(x[0]) ? x[1] : x[2]; }}},
      {{"ceildiv"},
       {2, 2, [](Numbers x) { return negative(floor_quotient(negative(x[0]), x[1])); }}},
      {{"lshift"}, {2, 2, [](Numbers x) { return times(x[0], power(2, x[1])); }}},
      {{"rshift"}, {2, 2, [](Numbers x) { return floor_quotient(x[0], power(2, x[1])); }}}};
  std::unordered_map<std::string_view, NumberFunction> all;
  for (const auto& [names, function] : by_names) {
    for (const std::string_view name : names)
      all.emplace(name, function).first->second.name = names[0];
  }
  return all;
}

}  // namespace

const NumberFunction* find_number_function(std::string_view name) {
  static const auto functions = number_functions();
  name.remove_prefix(name.rfind('.') + 1);
  for (const std::string_view prefix : {"_", "sym_"}) {
    if (name.starts_with(prefix)) name.remove_prefix(prefix.size());
  }
  const auto found = functions.find(lower_case(std::string(name)));
  return found != functions.end() ? &found->second : nullptr;
}

bool is_true(const c10::IValue& value) {
  return value.isTensor() ? value.toTensor().is_nonzero() : real(value) != 0;
}

}  // namespace torchrig::detail
