#include "torchrig/graph/expression.h"

#include <algorithm>
#include <charconv>

#include "torchrig/core/text.h"

namespace torchrig::detail {
namespace {

struct Infix {
  std::string_view sign;
  std::string_view function;
  int precedence;
};

constexpr int kComparison = 4;
constexpr int kSign = 8;
// A sign comes before any that it starts with.
constexpr auto kInfixes = std::to_array<Infix>({{"or", "or", 1},
                                                {"and", "and", 2},
                                                {"<<", "lshift", 5},
                                                {">>", "rshift", 5},
                                                {"==", "eq", kComparison},
                                                {"!=", "ne", kComparison},
                                                {"<=", "le", kComparison},
                                                {">=", "ge", kComparison},
                                                {"<", "lt", kComparison},
                                                {">", "gt", kComparison},
                                                {"+", "add", 6},
                                                {"-", "sub", 6},
                                                {"**", "pow", 9},
                                                {"*", "mul", 7},
                                                {"//", "floordiv", 7},
                                                {"/", "truediv", 7},
                                                {"%", "mod", 7}});

bool is_word_character(char c) {
  return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_';
}

}  // namespace

// Precedence climbing. The limit on terms also bounds the depth of the tree, and of the recursion.
class ExpressionParser {
 public:
  ExpressionParser(std::string_view text, const Expression::Resolve& resolve)
      : rest_(text), resolve_(resolve) {}

  Expression parse_all() {
    Expression all = conditional();
    if (peek() != '\0') reject();
    return all;
  }

 private:
  static constexpr int kMostTerms = 1000;

  [[noreturn]] void reject() const { fail("it cannot be read from ", quote(rest_.substr(0, 30))); }

  void count_term() {
    if (++terms_ > kMostTerms) fail("it is past the limit of ", kMostTerms, " terms");
  }

  char peek() {
    while (rest_.starts_with(' ')) rest_.remove_prefix(1);
    return rest_.empty() ? '\0' : rest_[0];
  }

  bool sees(std::string_view sign) {
    return peek() != '\0' && rest_.starts_with(sign) &&
           !(is_word_character(sign[0]) && rest_.size() > sign.size() &&
             is_word_character(rest_[sign.size()]));
  }

  bool take(std::string_view sign) {
    if (!sees(sign)) return false;
    rest_.remove_prefix(sign.size());
    return true;
  }

  void expect(std::string_view sign) {
    if (!take(sign)) reject();
  }

  std::string cut(size_t length) {
    std::string piece(rest_.substr(0, length));
    rest_.remove_prefix(piece.size());
    return piece;
  }

  std::string word() {
    if (!is_word_character(peek())) reject();
    return cut(std::ranges::find_if_not(rest_, is_word_character) - rest_.begin());
  }

  std::string key() {
    const char mark = peek();
    if (mark != '\'' && mark != '"') return word();
    cut(1);
    std::string text = cut(rest_.find(mark));
    expect({&mark, 1});
    return text;
  }

  static Expression call(std::string_view name, std::vector<Expression> arguments) {
    Expression result({});
    result.name_ = name;
    result.function_ = find_number_function(name);
    if (result.function_ == nullptr || !result.function_->takes(arguments.size()))
      fail("it calls the unknown function ", quote(name));
    result.arguments_ = std::move(arguments);
    return result;
  }

  Expression variable(const std::vector<std::string>& path) const {
    Expression result({});
    result.variable_ = resolve_(path);
    return result;
  }

  Expression conditional() {
    Expression chosen = binary(0);
    if (!take("if")) return chosen;
    Expression condition = binary(0);
    expect("else");
    return call("ite", {std::move(condition), std::move(chosen), conditional()});
  }

  Expression binary(int above) {
    Expression left = prefixed();
    // In a < b < c this is b.
    std::optional<Expression> middle;
    while (true) {
      const auto* infix =
          std::ranges::find_if(kInfixes, [&](const Infix& i) { return sees(i.sign); });
      if (infix == kInfixes.end() || infix->precedence <= above) return left;
      expect(infix->sign);
      const int before = terms_;
      Expression right = binary(infix->function == "pow" ? kSign : infix->precedence);
      const bool compares = infix->precedence == kComparison;
      left = compares && middle
                 ? call("and", {std::move(left), call(infix->function, {*middle, right})})
                 : call(infix->function, {std::move(left), right});
      middle = compares ? std::optional(std::move(right)) : std::nullopt;
      if (compares) terms_ += terms_ - before;
    }
  }

  Expression prefixed() {
    count_term();
    if (take("not")) return call("not", {binary(kComparison - 1)});
    if (take("-")) return call("neg", {binary(kSign)});
    if (take("(")) {
      Expression inner = conditional();
      expect(")");
      return inner;
    }
    if (take("True")) return Expression(true);
    if (take("False")) return Expression(false);
    return std::isdigit(static_cast<unsigned char>(peek())) != 0 ? literal() : named();
  }

  Expression literal() {
    int64_t whole = 0;
    double real = 0;
    const auto as_whole = std::from_chars(rest_.begin(), rest_.end(), whole);
    const auto as_real = std::from_chars(rest_.begin(), rest_.end(), real);
    if (as_real.ec != std::errc()) reject();
    cut(as_real.ptr - rest_.data());
    return as_whole == std::from_chars_result{as_real.ptr, {}} ? Expression(whole)
                                                               : Expression(real);
  }

  Expression named() {
    std::vector<std::string> path{word()};
    if (path[0] == "Symbol" || path[0] == "Float") return sympy_atom(path[0]);
    while (true) {
      if (take(".")) {
        path.push_back(word());
      } else if (take("[")) {
        path.push_back(key());
        expect("]");
      } else if (!take("()")) {
        break;
      }
    }
    if (!take("(")) return variable(path);
    std::vector<Expression> arguments{conditional()};
    while (take(",")) arguments.push_back(conditional());
    expect(")");
    return call(path.back(), std::move(arguments));
  }

  // Symbol('s0', integer=True) or Float('0.5', precision=53).
  Expression sympy_atom(const std::string& kind) {
    expect("(");
    const std::string text = key();
    cut(rest_.find(')'));
    expect(")");
    if (kind == "Symbol") return variable({kind, text});
    return ExpressionParser(text.substr(0, text.find_first_not_of("0123456789.e+-")), resolve_)
        .parse_all();
  }

  std::string_view rest_;
  const Expression::Resolve& resolve_;
  int terms_ = 0;
};

Expression Expression::parse(std::string_view text, const Resolve& resolve) {
  return ExpressionParser(text, resolve).parse_all();
}

std::vector<size_t> Expression::variables() const {
  if (variable_) return {*variable_};
  std::vector<size_t> all;
  for (const Expression& argument : arguments_)
    std::ranges::copy(argument.variables(), std::back_inserter(all));
  return all;
}

c10::IValue Expression::evaluate(std::span<const c10::IValue> variables) const {
  if (variable_) return variables[*variable_];
  if (function_ == nullptr) return number_;
  c10::SmallVector<c10::IValue, 3> values;
  for (const Expression& argument : arguments_) values.push_back(argument.evaluate(variables));
  return function_->call({values.data(), values.size()});
}

std::string Expression::text(const std::vector<std::string>& variable_names) const {
  if (variable_) return variable_names[*variable_];
  if (function_ == nullptr) return concat(number_);
  if (name_ == "Integer") return arguments_[0].text(variable_names);
  const auto* infix = std::ranges::find(kInfixes, lower_case(name_), &Infix::function);
  const bool is_infix = infix != kInfixes.end();
  std::string joined;
  for (const Expression& argument : arguments_) {
    if (!joined.empty()) joined += is_infix ? concat(' ', infix->sign, ' ') : ", ";
    const std::string part = argument.text(variable_names);
    joined += is_infix && argument.arguments_.size() > 1 ? '(' + part + ')' : part;
  }
  return is_infix ? joined : concat(name_ == "neg" ? "-" : name_, '(', joined, ')');
}

}  // namespace torchrig::detail
