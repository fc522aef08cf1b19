#include <cfloat>

#include "torchrig/inference/fused_operators.h"
#include "torchrig/inference/fusion.h"
#include "torchrig/inference/patterns.h"

namespace torchrig::detail {
namespace {

// Whether a node is a mean over just the last `count` dimensions.
bool is_trailing_mean(const Node& node, const Rewriter& graph, int64_t count) {
  if (!node.calls("aten::mean") || node.operands.size() != 4 || !graph.is_float(node.operands[0]) ||
      !node.operands[1].constant.isIntList() || !node.operands[3].is_none())
    return false;
  const int64_t dims = std::ssize(graph.info(node.operands[0].value).sizes);
  const std::vector<int64_t> listed = node.operands[1].constant.toIntVector();
  for (int64_t d = -count; d < 0; ++d) {
    if (std::ranges::count(listed, d) + std::ranges::count(listed, d + dims) != 1) return false;
  }
  return dims >= count && std::ssize(listed) == count;
}

Node norm_node(const Operand& input, int64_t size, const Operand& weight, const Operand& bias,
               double eps, bool centres) {
  Node fused = fused_node("fused_norm");
  fused.operands = {input, Operand::of(size), weight, bias, Operand::of(eps), Operand::of(centres)};
  return fused;
}

void fuse_stock_norm(const Node& node, Rewriter& graph) {
  const bool centres = node.calls("aten::layer_norm");
  if (!centres && !node.calls("aten::rms_norm")) return;
  const auto shape = for_each_dimension(node.operands[1], 1);
  const Operand& eps = *node.argument("eps");
  const auto number = eps.is_none() ? FLT_EPSILON : constant_number(eps);
  if (!shape || !number) return;
  graph.replace(norm_node(node.operands[0], shape->constant.toIntVector()[0], node.operands[2],
                          centres ? node.operands[3] : Operand(), *number, centres),
                {&node});
}

// x * rsqrt(x.pow(2).mean(-1, True) + eps), and perhaps times a weight.
void fuse_written_rms_norm(const Node& square, Rewriter& graph) {
  if (!square.calls("aten::pow") || constant_number(square.operands[1]) != 2) return;
  Rewriter::Group group{&square};
  while (const Node* next = group.size() < 6 ? graph.sole_reader(*group.back()) : nullptr)
    group.push_back(next);
  if (group.size() < 5 || !is_trailing_mean(*group[1], graph, 1) ||
      !(group[1]->operands[2].constant == true))
    return;
  const Operand& x = square.operands[0];
  const auto size = graph.info(result_of(square)).sizes.back().number();
  const Activation eps = activation_of(*group[2], graph).value_or(Activation());
  if (!size || eps.function != ElementFunction::kAffine || eps.a != 1 ||
      !group[3]->calls("aten::rsqrt") ||
      arithmetic_of(*group[4], graph) != ElementFunction::kMultiply ||
      other_operand(*group[4], *group[3]).value != x.value)
    return;
  const bool has_weight =
      group.size() == 6 && arithmetic_of(*group[5], graph) == ElementFunction::kMultiply &&
      graph.info(other_operand(*group[5], *group[4]).value).sizes == Shape{*size};
  const Operand weight = has_weight ? other_operand(*group[5], *group[4]) : Operand();
  group.resize(has_weight ? 6 : 5);
  graph.replace(norm_node(x, *size, weight, {}, eps.b, false), group);
}

void fuse_attention(const Node& node, Rewriter& graph) {
  if (!node.calls("aten::scaled_dot_product_attention") || !node.argument("dropout_p")->is_zero())
    return;
  Node fused = fused_node("fused_attention");
  copy_arguments(fused, node,
                 {"query", "key", "value", "attn_mask", "is_causal", "scale", "enable_gqa"});
  graph.replace(std::move(fused), {&node});
}

void fuse_max_pool(const Node& node, Rewriter& graph) {
  if (!node.calls("aten::max_pool2d") || !node.argument("ceil_mode")->is_zero()) return;
  Node fused = fused_node("fused_max_pool");
  fused.operands[0] = node.operands[0];
  for (size_t i = 1; i < fused.operands.size(); ++i) {
    const c10::IValue& given = node.operands[i].constant;
    // No stride means that of the window.
    const bool is_default = i == 2 && given.isIntList() && given.toListRef().empty();
    const auto setting = for_each_dimension(node.operands[is_default ? 1 : i], 2);
    if (!setting) return;
    fused.operands[i] = *setting;
  }
  graph.replace(std::move(fused), {&node});
}

void fuse_mean_pool(const Node& node, Rewriter& graph) {
  const bool is_adaptive = node.calls("aten::adaptive_avg_pool2d") &&
                           node.operands[1].constant.isIntList() &&
                           node.operands[1].constant.toIntVector() == std::vector<int64_t>{1, 1};
  if (!graph.is_float(node.operands[0], 4) || !(is_adaptive || is_trailing_mean(node, graph, 2)))
    return;
  Node fused = fused_node("fused_mean_pool");
  fused.operands = {node.operands[0], is_adaptive ? Operand::of(true) : node.operands[2]};
  graph.replace(std::move(fused), {&node});
}

}  // namespace

void fuse_reductions(Graph& graph, const Values& values) {
  Rewriter rewriter(graph, values);
  for (const Node& node : rewriter.nodes()) {
    if (!rewriter.is_free(node) || node.operands.empty() || !rewriter.is_float(node.operands[0]))
      continue;
    for (const auto fuse :
         {fuse_stock_norm, fuse_written_rms_norm, fuse_attention, fuse_max_pool, fuse_mean_pool})
      fuse(node, rewriter);
  }
  rewriter.finish();
}

}  // namespace torchrig::detail
