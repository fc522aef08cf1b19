#include "torchrig/inference/patterns.h"

#include "torchrig/graph/operators.h"

namespace torchrig::detail {
namespace {

using enum ElementFunction;

// Without "aten::". The in-place forms keep their underscore, and so match nothing.
std::string_view short_name(const Node& node) {
  const std::string_view name = node.op().schema().name();
  return name.starts_with("aten::") && !node.op().schema().is_mutable() ? name.substr(6) : "";
}

// Whether the operands after the first two leave the arithmetic plain.
bool has_no_options(const Node& node) {
  const Operand* alpha = node.argument("alpha");
  return alpha != nullptr ? constant_number(*alpha) == 1 : node.operands.size() == 2;
}

std::optional<Activation> make_activation(ElementFunction function, std::optional<double> a = 0,
                                          std::optional<double> b = 0) {
  if (!a || !b || std::isnan(*a) || std::isnan(*b)) return std::nullopt;
  return Activation{function, static_cast<float>(*a), static_cast<float>(*b)};
}

std::optional<Activation> arithmetic_with_constant(const Node& node, std::string_view name) {
  const auto number = node.operands.size() > 1 ? constant_number(node.operands[1]) : std::nullopt;
  if (!number || !has_no_options(node)) return std::nullopt;
  if (name == "add") return make_activation(kAffine, 1, number);
  if (name == "sub") return make_activation(kAffine, 1, -*number);
  if (name == "rsub") return make_activation(kAffine, -1, number);
  // Adding -0 changes no sign.
  if (name == "mul") return make_activation(kAffine, number, -0.0);
  if (name == "div" && std::isnormal(static_cast<float>(1 / *number)))
    return make_activation(kAffine, 1 / *number, -0.0);
  return std::nullopt;
}

}  // namespace

std::optional<double> constant_number(const Operand& operand) {
  const c10::IValue& value = operand.constant;
  if (value.isInt() || value.isDouble()) return value.toScalar().toDouble();
  if (value.isTensor() && value.toTensor().defined() && value.toTensor().dim() == 0 &&
      !value.toTensor().is_complex())
    return value.toTensor().item<double>();
  return std::nullopt;
}

std::optional<Activation> activation_of(const Node& node, const Rewriter& graph) {
  static const std::unordered_map<std::string_view, Activation> plain{
      {"abs", {kAbs}},
      {"hardsigmoid", {kHardSigmoid}},
      {"hardswish", {kHardSwish}},
      {"neg", {kAffine, -1, -0.0F}},
      {"relu", {kClamp, 0, INFINITY}},
      {"relu6", {kClamp, 0, 6}},
      {"rsqrt", {kRsqrt}},
      {"sigmoid", {kSigmoid}},
      {"silu", {kSilu}},
      {"sqrt", {kSqrt}},
      {"tanh", {kTanh}}};
  if (node.operands.empty() || !graph.is_float(node.operands[0])) return std::nullopt;
  const std::string_view name = short_name(node);
  const auto number = [&](size_t i) { return constant_number(node.operands[i]); };
  const auto bound = [&](size_t i, double none) {
    return node.operands[i].is_none() ? none : number(i);
  };
  if (const auto found = plain.find(name); found != plain.end()) return found->second;
  if (name == "hardtanh" || name == "clamp")
    return make_activation(kClamp, bound(1, -INFINITY), bound(2, INFINITY));
  if (name == "leaky_relu") return make_activation(kLeakyRelu, number(1));
  if (name == "elu" && number(2) == 1 && number(3) == 1) return make_activation(kElu, number(1));
  if (name == "gelu" && node.operands[1].constant == "none") return Activation{kGelu};
  if (name == "gelu" && node.operands[1].constant == "tanh") return Activation{kGeluTanh};
  return has_word("add div mul rsub sub", name) ? arithmetic_with_constant(node, name)
                                                : std::nullopt;
}

std::optional<ElementFunction> arithmetic_of(const Node& node, const Rewriter& graph) {
  static const std::unordered_map<std::string_view, ElementFunction> functions{
      {"add", kAdd}, {"div", kDivide}, {"mul", kMultiply}, {"sub", kSubtract}};
  const auto found = functions.find(short_name(node));
  if (found == functions.end() || node.operands.size() < 2 || !has_no_options(node) ||
      !graph.is_float(node.operands[0]) || !graph.is_float(node.operands[1]))
    return std::nullopt;
  return found->second;
}

const Operand& other_operand(const Node& node, const Node& known) {
  return node.operands[reads_result_of(node.operands[0], known) ? 1 : 0];
}

void copy_arguments(Node& fused, const Node& node, std::initializer_list<std::string_view> names) {
  for (const std::string_view name : names) *fused.argument(name) = *node.argument(name);
}

std::optional<Operand> for_each_dimension(const Operand& list, size_t dims) {
  if (!list.constant.isIntList()) return std::nullopt;
  std::vector<int64_t> items = list.constant.toIntVector();
  if (items.size() == 1) items.assign(dims, int64_t{items[0]});
  return items.size() == dims ? std::optional(Operand::of(items)) : std::nullopt;
}

Operand list_operand(std::vector<Operand> items, c10::TypePtr item_type) {
  return {
      .kind = Operand::Kind::List, .items = std::move(items), .item_type = std::move(item_type)};
}

}  // namespace torchrig::detail
