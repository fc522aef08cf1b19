#include "torchrig/exported/signature.h"

#include <charconv>
#include <cmath>
#include <set>

#include "torchrig/core/tensors.h"
#include "torchrig/core/text.h"
#include "torchrig/core/warnings.h"

namespace torchrig {

std::string ExportedValue::describe() const {
  if (fixed) return detail::concat("the constant ", detail::escape(detail::concat(*fixed)));
  if (dtype == at::ScalarType::Undefined) return "unknown";
  std::vector<std::string> sizes;
  for (const auto& [text, min, max] : shape) {
    sizes.push_back(detail::escape(text));
    if (min != max && max != INT64_MAX) sizes.back() += detail::concat(" (", min, " to ", max, ')');
    if (min > 0 && max == INT64_MAX) sizes.back() += detail::concat(" (", min, " or more)");
  }
  if (is_tensor) return detail::dtype_name(dtype) + " [" + detail::comma_list(sizes) + ']';
  if (dtype == at::kLong) return "an int " + detail::comma_list(sizes);
  return dtype == at::kBool ? "a bool" : "a float";
}

namespace detail {
namespace {

ExportedValue described(const DeclaredValues::Value& value, const DeclaredValues& declared) {
  ExportedValue result{value.name, value.type.is_tensor, value.type.dtype, {}, value.fixed};
  if (!value.type.is_tensor && value.type.dtype != at::kLong) return result;
  for (const Size& size : value.type.sizes) {
    ExportedSize& entry = result.shape.emplace_back(size.text());
    if (const auto number = size.number()) {
      entry.min = entry.max = *number;
    } else if (const auto range = declared.ranges.find(entry.text);
               range != declared.ranges.end()) {
      // The exporter assumes that a size is at least 2, and Python lets 0 and 1 pass even so.
      if (range->second.first > 2) entry.min = range->second.first;
      entry.max = range->second.second;
    }
  }
  return result;
}

bool equals_constant(const c10::IValue& given, const c10::IValue& fixed) {
  if (fixed.isNone()) return given.isNone() || (given.isTensor() && !given.toTensor().defined());
  if (fixed.isString()) return given.isString() && given.toStringRef() == fixed.toStringRef();
  if (!given.isScalar() || !fixed.isScalar()) return false;
  const double a = given.toScalar().toDouble();
  const double b = fixed.toScalar().toDouble();
  // A C++ float is as near as it can be.
  return a == b || (fixed.isDouble() && a == static_cast<float>(b)) ||
         (std::isnan(a) && std::isnan(b));
}

std::optional<int64_t> index_in(const std::string& text) {
  int64_t index = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), index);
  return error == std::errc() && index >= 0 ? std::optional(index) : std::nullopt;
}

}  // namespace

c10::IValue Signature::Measure::of(const std::vector<c10::IValue>& inputs) const {
  if (kind == Kind::Number) return inputs[input];
  const at::Tensor& tensor = inputs[input].toTensor();
  if (kind == Kind::Offset) return tensor.storage_offset();
  return kind == Kind::Size ? tensor.size(dimension) : tensor.stride(dimension);
}

Signature::Signature(const DeclaredValues& declared) {
  for (const auto& input : declared.inputs) {
    input_by_name_.emplace(input.name, inputs_.size());
    inputs_.push_back(described(input, declared));
    if (!inputs_.back().shape.empty()) add_rules(inputs_.size() - 1, input.type.sizes);
  }
  order_rules();
  for (const auto& output : declared.outputs) outputs_.push_back(described(output, declared));
  for (const std::string& guard : declared.guards) read_guard(guard);
}

// A size that is unknown has the expression None, and may be anything.
void Signature::add_rules(size_t input, const Shape& sizes) {
  const auto symbol_at = [&](const auto& path) {
    const auto [symbol, is_new] = symbol_by_name_.emplace(path.back(), symbols_.size());
    if (is_new) symbols_.push_back(path.back());
    return symbol->second;
  };
  const auto kind = inputs_[input].is_tensor ? Measure::Kind::Size : Measure::Kind::Number;
  for (size_t d = 0; d < sizes.size(); ++d) {
    rules_.push_back(
        {{input, kind, static_cast<int64_t>(d)},
         sizes[d].is_unknown() ? Expression({}) : Expression::parse(sizes[d].text(), symbol_at),
         inputs_[input].shape[d]});
  }
}

void Signature::order_rules() {
  std::ranges::stable_partition(
      rules_, [](const Rule& rule) { return rule.expected.variable().has_value(); });
  std::set<size_t> found;
  std::vector<Rule> kept;
  for (Rule& rule : rules_) {
    std::set<size_t> unknown;
    for (const size_t symbol : rule.expected.variables()) {
      if (!found.contains(symbol)) unknown.insert(symbol);
    }
    if (unknown.size() > 1 || rule.size.text == "?") {
      rank_zero_warn_once(concat("The size ", escape(rule.size.text), " of the exported input ",
                                 quote(inputs_[rule.measure.input].name),
                                 " cannot be checked. Keep to the sizes that the export allows."));
      continue;
    }
    if (!unknown.empty()) rule.finds = *unknown.begin();
    found.merge(unknown);
    kept.push_back(std::move(rule));
  }
  rules_ = std::move(kept);
}

void Signature::read_guard(const std::string& code) {
  try {
    guards_.push_back(
        Expression::parse(code, [&](const auto& path) { return find_measure(path); }));
  } catch (const Error& error) {
    rank_zero_warn_once(concat("The exported program holds only if ", quote(code),
                               ". That is not checked, since ", error.what(),
                               ". Keep to such inputs."));
  }
}

size_t Signature::find_measure(const std::vector<std::string>& path) {
  Measure measure{0, Measure::Kind::Number};
  size_t end = path.size();
  if (path.back() == "storage_offset") {
    measure.kind = Measure::Kind::Offset;
    end -= 1;
  } else if (end > 3 && (path[end - 2] == "size" || path[end - 2] == "stride")) {
    measure.kind = path[end - 2] == "size" ? Measure::Kind::Size : Measure::Kind::Stride;
    measure.dimension = index_in(path.back()).value_or(INT64_MAX);
    end -= 2;
  }
  std::string name;
  for (size_t i = 1; i < end; ++i) name += (i > 1 ? "." : "") + path[i];
  // Python's *args are named args_0 and so on, and its **kwargs by their keys alone.
  const size_t dot = name.find('.');
  auto found = input_by_name_.find(name);
  if (found == input_by_name_.end() && dot != std::string::npos) {
    found = input_by_name_.find(std::string(name).replace(dot, 1, "_"));
    if (found == input_by_name_.end()) found = input_by_name_.find(name.substr(dot + 1));
  }
  measure.input = found != input_by_name_.end() ? found->second : SIZE_MAX;
  if (end == 3 && path[1] == "flat_args") measure.input = index_in(path[2]).value_or(INT64_MAX);
  if (measure.input >= inputs_.size()) fail("it has no input ", quote(name));

  const ExportedValue& input = inputs_[measure.input];
  const bool is_number = measure.kind == Measure::Kind::Number;
  const bool has_dimension = !is_number && measure.kind != Measure::Kind::Offset;
  if (input.is_tensor == is_number || (input.fixed && !input.fixed->isScalar()) ||
      (has_dimension && measure.dimension >= std::ssize(input.shape)))
    fail("it asks of ", quote(name), " what that has not");
  measures_.push_back(measure);
  measure_names_.push_back(input.name);
  if (!is_number)
    measure_names_.back() += concat('.', path[end], '(', has_dimension ? path.back() : "", ')');
  return measures_.size() - 1;
}

void Signature::reject(size_t index, const c10::IValue& given, const std::string& more) const {
  const bool is_tensor = given.isTensor() && given.toTensor().defined();
  const bool is_plain = given.isScalar() || given.isNone() || given.isString();
  fail("The input ", quote(inputs_[index].name), " is ",
       is_tensor ? concat(dtype_name(given.toTensor().scalar_type()), ' ', given.toTensor().sizes())
       : is_plain         ? escape(concat(given))
       : given.isTensor() ? "an undefined tensor"
                          : "a " + given.tagKind(),
       ", but was exported as ", inputs_[index].describe(), more,
       ". Give it so, or export the program with such an input.");
}

void Signature::check_kind(size_t index, c10::IValue& value,
                           const std::function<bool(at::ScalarType)>& accepts) const {
  const ExportedValue& input = inputs_[index];
  if (input.fixed) {
    if (!equals_constant(value, *input.fixed)) reject(index, value);
    value = *input.fixed;
  } else if (input.is_tensor) {
    if (!value.isTensor() || !value.toTensor().defined()) reject(index, value);
    const at::ScalarType dtype = value.toTensor().scalar_type();
    if (value.toTensor().dim() != std::ssize(input.shape) ||
        (dtype != input.dtype &&
         !(at::isFloatingType(dtype) && at::isFloatingType(input.dtype) && accepts(dtype))))
      reject(index, value);
  } else if (input.dtype == at::kDouble && (value.isInt() || value.isDouble())) {
    value = value.toScalar().toDouble();
  } else if (input.dtype == at::kLong ? !value.isInt()
                                      : input.dtype != at::kBool || !value.isBool()) {
    reject(index, value);
  }
}

void Signature::check_sizes(const std::vector<c10::IValue>& inputs) const {
  std::vector<c10::IValue> symbols(symbols_.size());
  const auto expected_by = [&](const Rule& rule) {
    return rule.expected.evaluate(symbols).toScalar().toDouble();
  };
  for (const Rule& rule : rules_) {
    const size_t index = rule.measure.input;
    const int64_t actual = rule.measure.of(inputs).toInt();
    if (rule.finds) {
      // The exporter allows only a * symbol + b here.
      symbols[*rule.finds] = 0;
      const double offset = expected_by(rule);
      symbols[*rule.finds] = 1;
      const double slope = expected_by(rule) - offset;
      if (slope >= 1)
        symbols[*rule.finds] = std::lround((static_cast<double>(actual) - offset) / slope);
    }
    const bool is_below = actual < rule.size.min && (rule.size.min > 0 || inputs_[index].is_tensor);
    if (is_below || actual > rule.size.max) reject(index, inputs[index]);
    if (expected_by(rule) == static_cast<double>(actual)) continue;
    std::string more;
    for (const size_t symbol : rule.expected.variables()) {
      const auto finder = std::ranges::find(rules_, std::optional(symbol), &Rule::finds);
      if (&*finder == &rule) continue;
      more += concat(", where ", escape(symbols_[symbol]), " is ", symbols[symbol], " in ",
                     quote(inputs_[finder->measure.input].name));
    }
    reject(index, inputs[index], more);
  }
}

void Signature::check_guards(const std::vector<c10::IValue>& inputs) const {
  std::vector<c10::IValue> values;
  values.reserve(measures_.size());
  for (const Measure& measure : measures_) values.push_back(measure.of(inputs));
  for (const Expression& guard : guards_) {
    if (is_true(guard.evaluate(values))) continue;
    std::set<std::string> facts;
    for (const size_t i : guard.variables())
      facts.insert(concat(measure_names_[i], " is ", values[i]));
    fail("The exported program holds only if ", escape(guard.text(measure_names_)), ", but ",
         escape(comma_list({facts.begin(), facts.end()})),
         ". Change the inputs, or export it with such inputs.");
  }
}

void Signature::check(std::vector<c10::IValue>& inputs,
                      const std::function<bool(at::ScalarType)>& accepts) const {
  for (size_t i = 0; i < inputs.size(); ++i) check_kind(i, inputs[i], accepts);
  check_sizes(inputs);
  check_guards(inputs);
}

}  // namespace detail
}  // namespace torchrig
