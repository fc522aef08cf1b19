#include "torchrig/inference/token_plan.h"

#include <algorithm>

#include "torchrig/graph/operators.h"

namespace torchrig::detail {
namespace {

bool is_fixed_size(const Size& size) {
  return size.number().has_value();
}

bool calls_one_of(const Node& node, std::string_view names) {
  return node.kind == Node::Kind::Operator && has_word(names, node.op().schema().name());
}

bool is_linear_layer(const Node& node) {
  return calls_one_of(node,
                      "aten::linear aten::addmm torchrig::fused_linear torchrig::joined_linear");
}

// With operands of fixed sizes beside those by token, these cannot mix two tokens.
bool keeps_tokens_apart(const Node& node) {
  const OperatorTraits traits = traits_of(node);
  return is_linear_layer(node) ||
         calls_one_of(node,
                      "aten::layer_norm aten::rms_norm torchrig::fused_norm "
                      "torchrig::fused_chain") ||
         (traits.dims == OperatorTraits::Dims::Pointwise && is_pure(node));
}

class Planner {
 public:
  Planner(const Values& values, ValueId mask)
      : values_(values), shape_(values[mask].sizes), knows_mask_(values.size()) {
    knows_mask_[mask] = true;
  }

  bool is_by_token(ValueId value) const {
    const ValueInfo& info = values_[value];
    return info.is_tensor && info.dtype == at::kFloat && info.sizes.size() == 3 &&
           info.sizes[0] == shape_[0] && info.sizes[1] == shape_[1] && info.sizes[2].number() > 1;
  }

  // The nodes come in their order.
  TokenUse use_of(const Node& node) {
    const Operand* const mask = node.argument("attn_mask");
    const bool is_masked = mask != nullptr && mask->reads_value() && knows_mask_[mask->value];
    const std::vector<ValueId> reads = reads_of(node);
    const std::vector<ValueId> results = results_of(node);
    // Padding that has met the mask may mean something, such as minus infinity before a maximum.
    const bool meets_mask = traits_of(node).dims != OperatorTraits::Dims::Blind &&
                            std::ranges::any_of(reads, [&](ValueId value) {
                              return knows_mask_[value] && !(is_masked && value == mask->value);
                            });
    for (const ValueId value : results) knows_mask_[value] = meets_mask && values_[value].is_tensor;
    if (meets_mask) return TokenUse::Padded;
    if (is_masked && node.calls("torchrig::fused_attention") && has_heads(node.operands[0]) &&
        has_heads(node.operands[1]))
      return TokenUse::Attends;
    const auto by_token = std::bind_front(&Planner::is_by_token, this);
    const bool packs =
        keeps_tokens_apart(node) && !results.empty() && std::ranges::all_of(results, by_token) &&
        std::ranges::all_of(
            reads, [&](ValueId value) { return is_by_token(value) || has_fixed_sizes(value); });
    return packs ? TokenUse::Packed : TokenUse::Padded;
  }

 private:
  bool has_fixed_sizes(ValueId value) const {
    return values_[value].is_typed() && std::ranges::all_of(values_[value].sizes, is_fixed_size);
  }

  bool has_heads(const Operand& operand) const {
    const Shape& sizes = values_[operand.value].sizes;
    return sizes.size() == 4 && sizes[0] == shape_[0] && sizes[2] == shape_[1];
  }

  const Values& values_;
  const Shape& shape_;
  std::vector<bool> knows_mask_;
};

}  // namespace

TokenPlan::TokenPlan(const Graph& graph, const Values& values) {
  const auto mask = std::ranges::find_if(graph.inputs, [&](ValueId value) {
    const ValueInfo& info = values[value];
    return info.name == "attention_mask" && info.sizes.size() == 2 &&
           std::ranges::all_of(info.sizes, &Size::is_symbol) && info.sizes[0] != info.sizes[1];
  });
  if (mask == graph.inputs.end()) return;
  mask_place = mask - graph.inputs.begin();
  Planner planner(values, *mask);
  int64_t lead = 0;
  for (const Node& node : graph.nodes) {
    uses.push_back(planner.use_of(node));
    if (is_linear_layer(node)) lead += uses.back() == TokenUse::Packed ? 1 : -1;
  }
  saves_most = lead > 0;
  for (ValueId value = 0; value < values.size(); ++value)
    is_by_token.push_back(planner.is_by_token(value));
  for (const Graph* each : graphs_in(graph)) {
    if (std::ranges::any_of(each->nodes,
                            [](const Node& node) { return !written_by(node).empty(); }))
      uses.clear();
  }
}

}  // namespace torchrig::detail
