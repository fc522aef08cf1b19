#include <ranges>
#include <set>

#include "torchrig/graph/aliases.h"
#include "torchrig/inference/fused_operators.h"
#include "torchrig/inference/fusion.h"
#include "torchrig/inference/patterns.h"

namespace torchrig::detail {
namespace {

// How far before a chain's last node its others are looked for.
constexpr size_t kChainReach = 64;

// How often a node multiplies its first operand by itself. 0 unless it is a square or a cube.
int self_products(const Node& node, const Rewriter& graph) {
  if (node.operands.empty() || !graph.is_float(node.operands[0])) return 0;
  if (node.calls("aten::square") && node.operands.size() == 1) return 1;
  if (!node.calls("aten::pow") || node.operands.size() != 2) return 0;
  const std::optional<double> power = constant_number(node.operands[1]);
  return power == 2 ? 1 : power == 3 ? 2 : 0;
}

bool is_chain_link(const Node& node, const Rewriter& graph) {
  return graph.is_free(node) && (activation_of(node, graph) || arithmetic_of(node, graph) ||
                                 self_products(node, graph) > 0);
}

// Empty if it would be past the kernel's limits. The group is from its last node to its first.
std::optional<Node> chain_node(const char* name, const Rewriter::Group& group,
                               const Rewriter& graph) {
  std::unordered_map<ValueId, int64_t> places;
  std::vector<Operand> inputs;
  for (const Node* node : group) places[result_of(*node)];
  for (const Node* node : std::views::reverse(group)) {
    for (const ValueId value : reads_of(*node)) {
      if (places.emplace(value, inputs.size()).second) inputs.push_back(Operand::reading(value));
    }
  }
  std::vector<int64_t> steps;
  std::vector<double> constants;
  const auto add_step = [&](Activation activation, int64_t first, int64_t second) {
    steps.insert(steps.end(), {static_cast<int64_t>(activation.function), first, second});
    constants.insert(constants.end(), {activation.a, activation.b});
    return std::ssize(inputs) + (std::ssize(steps) / 3) - 1;
  };
  for (const Node* node : std::views::reverse(group)) {
    const int64_t x = places[node->operands[0].value];
    int64_t result = x;
    if (const auto activation = activation_of(*node, graph)) result = add_step(*activation, x, x);
    if (const auto function = arithmetic_of(*node, graph))
      result = add_step({*function}, x, places[node->operands[1].value]);
    for (int i = self_products(*node, graph); i > 0; --i)
      result = add_step({ElementFunction::kMultiply}, result, x);
    places[result_of(*node)] = result;
  }
  if (inputs.size() > kMostChainInputs || steps.size() > 3 * kMostChainSteps) return std::nullopt;
  Node fused = fused_node(name);
  fused.operands = {list_operand(std::move(inputs), c10::TensorType::get()), Operand::of(steps),
                    Operand::of(constants)};
  return fused;
}

// Grows each chain back from its last node, and fuses those that `gains` accepts.
void fuse_chains_as(const char* name, Rewriter& graph,
                    c10::function_ref<bool(const Node&)> may_join,
                    c10::function_ref<bool(const Rewriter::Group&, const Node& fused)> gains) {
  const std::vector<Node>& nodes = graph.nodes();
  const auto is_link = [&](const Node& node) {
    return is_chain_link(node, graph) && may_join(node);
  };
  for (size_t last = nodes.size(); last-- > 0;) {
    if (!is_link(nodes[last])) continue;
    Rewriter::Group group{&nodes[last]};
    std::optional<Node> fused = chain_node(name, group, graph);
    for (size_t i = last; i-- > last - std::min(last, kChainReach);) {
      // A result that is broadcast would be computed many times.
      if (!graph.is_free(nodes[i]) || !graph.is_read_only_by(nodes[i], group) ||
          !is_link(nodes[i]) ||
          graph.info(result_of(nodes[i])).sizes != graph.info(result_of(nodes[last])).sizes)
        continue;
      group.push_back(&nodes[i]);
      if (auto longer = chain_node(name, group, graph)) {
        fused = std::move(longer);
      } else {
        group.pop_back();
      }
    }
    if (fused && gains(group, *fused)) graph.replace(std::move(*fused), group);
  }
  graph.finish();
}

// The values that LibTorch keeps for the node's backward.
std::vector<ValueId> values_kept_by(const Node& node, const Rewriter& graph) {
  using enum ElementFunction;
  const auto activation = activation_of(node, graph);
  const auto function = activation ? activation->function : arithmetic_of(node, graph);
  if (function == kAffine || function == kAdd || function == kSubtract) return {};
  if (function == kSigmoid || function == kTanh || function == kSqrt || function == kRsqrt)
    return results_of(node);
  return reads_of(node);
}

}  // namespace

void fuse_chains(Graph& graph, const Values& values) {
  Rewriter rewriter(graph, values);
  const auto always = [](const auto&...) { return true; };
  fuse_chains_as("fused_chain", rewriter, always, always);
}

void fuse_trained_chains(Graph& graph, const Values& values) {
  const Aliases aliases(graph, values);
  const std::vector<bool> is_given = aliases.aliases_of(graph.inputs);
  Rewriter rewriter(graph, values);
  // Backward needs the chain's inputs, which LibTorch's might not. So none may change before then.
  const auto may_join = [&](const Node& node) {
    const auto activation = activation_of(node, rewriter);
    return (!activation || is_smooth(activation->function)) &&
           std::ranges::all_of(reads_of(node), [&](ValueId value) {
             return values[value].sizes == values[result_of(node)].sizes && !is_given[value] &&
                    !aliases.may_be_written(value) && !aliases.may_escape(value);
           });
  };
  const auto gains = [&](const Rewriter::Group& group, const Node& fused) {
    std::set<ValueId> kept;
    for (const Node* node : group)
      std::ranges::copy(values_kept_by(*node, rewriter), std::inserter(kept, kept.end()));
    // Whatever reads the result may keep that in any case.
    kept.erase(result_of(*group[0]));
    return group.size() > 1 && fused.operands[0].items.size() <= kept.size();
  };
  fuse_chains_as("trained_chain", rewriter, may_join, gains);
}

}  // namespace torchrig::detail
