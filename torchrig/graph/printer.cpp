#include <charconv>
#include <unordered_set>

#include "torchrig/core/tensors.h"
#include "torchrig/core/text.h"
#include "torchrig/graph/graph_text.h"

// See Note [The text of a graph].
namespace torchrig::detail {
namespace {

std::string float_text(double number) {
  std::array<char, 32> digits{};
  std::string text(digits.data(), std::to_chars(digits.begin(), digits.end(), number).ptr);
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

std::string shape_text(const Shape& shape) {
  std::vector<std::string> sizes;
  std::ranges::transform(shape, std::back_inserter(sizes), &Size::text);
  return escape(comma_list(sizes));
}

std::string type_text(const ValueInfo& value) {
  if (!value.is_typed()) return value.is_tensor ? "tensor" : "any";
  if (!value.is_tensor) {
    if (value.dtype == at::kBool) return "bool";
    return concat(value.dtype == at::kLong ? "int(" : "float(", shape_text(value.sizes), ')');
  }
  const std::string text = concat(dtype_name(value.dtype), '[', shape_text(value.sizes), ']');
  const std::string strides = shape_text(value.strides);
  return strides == shape_text(contiguous_strides(value.sizes)) ? text
                                                                : concat(text, '{', strides, '}');
}

bool takes_dtype(const c10::Argument& argument) {
  const auto optional = argument.real_type()->cast<c10::OptionalType>();
  return (optional ? optional->getElementType() : argument.real_type())->kind() ==
         c10::TypeKind::ScalarTypeType;
}

// Prints one graph.
class GraphPrinter {
 public:
  GraphPrinter(const Values& values, const Layers& layers, std::string indent)
      : values_(values), layers_(layers), indent_(std::move(indent)) {}

  std::string print(const Graph& graph) {
    std::vector<std::string> inputs;
    inputs.reserve(graph.inputs.size());
    for (const ValueId input : graph.inputs)
      inputs.push_back(definition(input) + (values_[input].outlives_call ? " persistent" : ""));
    std::string text = concat("graph(", comma_list(inputs), ") {\n");
    for (const Node& node : graph.nodes) text += concat(indent_, "  ", line(node), '\n');
    return concat(text, indent_, "  return ", operands(graph.outputs), '\n', indent_, '}');
  }

 private:
  std::string definition(ValueId value) {
    std::string name = values_[value].name;
    std::ranges::replace_if(name, [](unsigned char c) { return std::isalnum(c) == 0; }, '_');
    while (name.empty() || !taken_.insert(name).second) name += concat('_', taken_.size());
    names_[value] = '%' + name;
    return concat('%', name, ": ", type_text(values_[value]));
  }

  std::string result(const Result& result) {
    std::vector<std::string> items;
    items.reserve(result.values.size());
    for (const ValueId value : result.values) items.push_back(definition(value));
    return result.is_list ? '[' + comma_list(items) + ']' : items.empty() ? "_" : items[0];
  }

  std::string operands(const std::vector<Operand>& all) const {
    std::vector<std::string> items;
    items.reserve(all.size());
    for (const Operand& each : all) items.push_back(operand(each));
    return comma_list(items);
  }

  std::string operand(const Operand& operand) const {
    if (operand.reads_value()) return names_.at(operand.value);
    if (operand.kind == Operand::Kind::Device) return "device";
    if (operand.kind == Operand::Kind::List) return '[' + operands(operand.items) + ']';
    if (operand.kind == Operand::Kind::ByMode) return "by_mode(" + operands(operand.items) + ')';
    return constant_text(operand.constant);
  }

  std::string arguments(const Node& node) const {
    if (node.kind != Node::Kind::Operator) return operands(node.operands);
    std::vector<std::string> items;
    size_t needed = 0;
    for (const c10::Argument& formal : node.op().schema().arguments()) {
      const Operand& given = node.operands[items.size()];
      items.push_back(operand(given));
      const auto& usual = formal.default_value();
      if (!usual || constant_text(*usual) != items.back()) needed = items.size();
      if (given.constant.isInt() && takes_dtype(formal) &&
          std::cmp_less(given.constant.toInt(), c10::NumScalarTypes) && given.constant.toInt() >= 0)
        items.back() = dtype_name(given.constant.toScalarType());
    }
    items.resize(needed);
    return comma_list(items);
  }

  std::string line(const Node& node) {
    std::string text = concat(name_of(node), '(', arguments(node), ')');
    if (node.kept > 0) text += concat(" kept ", node.kept);
    if (node.checkpoint > 0) text += concat(" checkpoint ", node.checkpoint);
    if (node.checks_rows) text += " checks_rows";
    if (node.in_eval) text += " in_eval " + operand(*node.in_eval);
    if (node.layer() != 0) text += " in " + constant_text(layers_[node.layer()].name);
    for (const Graph& inner : node.graphs)
      text += ' ' + GraphPrinter(values_, layers_, indent_ + "  ").print(inner);
    std::vector<std::string> results;
    results.reserve(node.results.size());
    for (const Result& each : node.results) results.push_back(result(each));
    return results.empty() ? text : concat(comma_list(results), " = ", text);
  }

  const Values& values_;
  const Layers& layers_;
  std::string indent_;
  std::unordered_map<ValueId, std::string> names_;
  std::unordered_set<std::string> taken_;
};

}  // namespace

std::string constant_text(const c10::IValue& value) {
  if (value.isTensor())
    return value.toTensor().defined() ? constant_text(value.toTensor().item()) : "None";
  if (value.isDouble()) return float_text(value.toDouble());
  if (value.isString()) return '"' + escape(value.toStringRef()) + '"';
  if (value.isDevice()) return concat("device(\"", value.toDevice(), "\")");
  if (value.isComplexDouble()) {
    return concat("complex(", float_text(value.toComplexDouble().real()), ", ",
                  float_text(value.toComplexDouble().imag()), ')');
  }
  if (!value.isList()) return concat(value);
  std::vector<std::string> items;
  std::ranges::transform(value.toListRef(), std::back_inserter(items), constant_text);
  return '[' + comma_list(items) + ']';
}

std::string name_of(const Node& node) {
  if (node.kind == Node::Kind::Operator) return c10::toString(node.op().operator_name());
  if (node.kind == Node::Kind::Arithmetic) return std::string(node.function->name);
  return std::string(Node::kKindNames[static_cast<size_t>(node.kind)]);
}

std::string print_graph(const Graph& graph, const Values& values, const Layers& layers) {
  return GraphPrinter(values, layers, "").print(graph) + '\n';
}

}  // namespace torchrig::detail
