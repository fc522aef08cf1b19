#include "torchrig/exported/signature.h"

#include <charconv>
#include <cmath>
#include <set>

#include "torchrig/core/tensors.h"
#include "torchrig/core/warnings.h"
#include "torchrig/exported/operands.h"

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

// The arguments of the graph that are the user's, and not weights or mutations.
std::vector<const Json*> users_arguments(const Json& arguments, const Json& specs) {
  std::vector<const Json*> chosen;
  for (size_t i = 0; i < specs.size(); ++i) {
    if (is_users(specs[i])) chosen.push_back(&arguments.at(i));
  }
  return chosen;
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

Signature::Signature(const Json& program, const std::vector<std::string>& input_names,
                     const std::vector<std::string>& output_names, const Pt2Archive& archive) {
  const Json& graph = program.at("graph_module").at("graph");
  const Json& specs = program.at("graph_module").at("signature");
  const auto inputs = users_arguments(graph.at("inputs"), specs.at("input_specs"));
  const auto outputs = users_arguments(graph.at("outputs"), specs.at("output_specs"));
  if (inputs.size() != input_names.size() || outputs.size() != output_names.size())
    archive.damaged("its graph has other inputs or outputs than its signature");
  for (size_t i = 0; i < inputs.size(); ++i) {
    std::vector<Expression> sizes;
    const ExportedValue& input =
        inputs_.emplace_back(read_value(input_names[i], *inputs[i], program, sizes, archive));
    input_by_name_.emplace(input.name, i);
    for (size_t d = 0; d < sizes.size(); ++d) {
      rules_.push_back({{i, input.is_tensor ? Measure::Kind::Size : Measure::Kind::Number,
                         static_cast<int64_t>(d)},
                        sizes[d],
                        input.shape[d]});
    }
  }
  order_rules();
  for (size_t i = 0; i < outputs.size(); ++i) {
    std::vector<Expression> sizes;
    outputs_.push_back(read_value(output_names[i], *outputs[i], program, sizes, archive));
  }
  for (const Json& guard : program.value("guards_code", Json::array())) read_guard(guard);
}

ExportedValue Signature::read_value(const std::string& name, const Json& argument,
                                    const Json& program, std::vector<Expression>& sizes,
                                    const Pt2Archive& archive) {
  ExportedValue value{.name = name, .is_tensor = argument.contains("as_tensor")};
  const Json& graph = program.at("graph_module").at("graph");
  const auto add_size = [&](const Json& size) {
    auto [expression, described] = read_size(size, program);
    sizes.push_back(std::move(expression));
    value.shape.push_back(std::move(described));
  };
  const std::string* in_graph = value_name(argument);
  if (in_graph == nullptr) {
    value.fixed = read_constant(argument, archive);
  } else if (value.is_tensor) {
    const Json& meta = graph.at("tensor_values").at(*in_graph);
    value.dtype = archive.dtype(meta.at("dtype"));
    for (const Json& size : meta.at("sizes")) add_size(size);
  } else if (argument.contains("as_sym_int")) {
    value.dtype = at::kLong;
    add_size(graph.at("sym_int_values").at(*in_graph));
  } else {
    value.dtype = argument.contains("as_sym_bool") ? at::kBool : at::kDouble;
  }
  return value;
}

// A size that cannot be read has the expression None, and may be anything.
std::pair<Expression, ExportedSize> Signature::read_size(const Json& size, const Json& program) {
  if (size.contains("as_int")) {
    const auto fixed = size.at("as_int").get<int64_t>();
    return {Expression(fixed), {std::to_string(fixed), fixed, fixed}};
  }
  Expression expression({});
  try {
    expression = Expression::parse(
        size.at("as_expr").at("expr_str").get<std::string>(), [&](const auto& path) {
          const auto [symbol, is_new] = symbol_by_name_.emplace(path.back(), symbols_.size());
          if (is_new) symbols_.push_back(path.back());
          return symbol->second;
        });
  } catch (const Error&) {
    return {expression, {"?"}};
  }
  ExportedSize described{expression.text(symbols_)};
  // SymPy writes a product without spaces.
  std::string key = described.text;
  for (size_t at = 0; (at = key.find(" * ")) != std::string::npos;) key.replace(at, 3, "*");
  std::erase_if(key, [](char c) { return c == '(' || c == ')'; });
  const Json& ranges = program.at("range_constraints");
  if (const auto range = ranges.find(key); range != ranges.end()) {
    // The exporter assumes that a size is at least 2, and Python lets 0 and 1 pass even so.
    if (const Json& min = range->at("min_val"); min.is_number() && min > 2) described.min = min;
    if (const Json& max = range->at("max_val"); max.is_number()) described.max = max;
  }
  return {expression, described};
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
