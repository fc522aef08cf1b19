#include "torchrig/graph/passes.h"

#include <numeric>
#include <ranges>
#include <set>
#include <unordered_set>

#include "torchrig/graph/aliases.h"
#include "torchrig/graph/operators.h"

namespace torchrig::detail {
namespace {

bool is_int(const Operand* operand, int64_t value) {
  return operand->constant.isInt() && operand->constant.toInt() == value;
}

bool returns_its_input(const Node& node) {
  if (node.kind != Node::Kind::Operator || node.results.size() != 1 || node.operands.empty() ||
      node.operands[0].kind != Operand::Kind::Value)
    return false;
  if (node.calls("aten::slice")) {
    const Operand* start = node.argument("start");
    const Operand* end = node.argument("end");
    return (start->is_none() || is_int(start, 0)) && (end->is_none() || is_int(end, INT64_MAX)) &&
           is_int(node.argument("step"), 1);
  }
  if (node.calls("aten::dropout")) {
    const c10::IValue& rate = node.argument("p")->constant;
    const c10::IValue& train = node.argument("train")->constant;
    return (rate.isDouble() && rate.toDouble() == 0) || (train.isBool() && !train.toBool());
  }
  return node.calls("aten::alias");
}

bool is_cheap_to_keep(const ValueInfo& value) {
  constexpr int64_t kMostElements = 1 << 22;
  const Size elements =
      std::accumulate(value.sizes.begin(), value.sizes.end(), Size(1), std::multiplies());
  return !value.is_tensor ||
         (value.is_typed() && elements.number().value_or(INT64_MAX) <= kMostElements);
}

void drop_unread(Graph& graph) {
  const std::vector<ValueId> outputs = reads_of(graph.outputs);
  std::unordered_set<ValueId> read(outputs.begin(), outputs.end());
  std::vector<Node> kept;
  for (Node& node : std::views::reverse(graph.nodes)) {
    if (is_pure(node) &&
        std::ranges::none_of(results_of(node), [&](ValueId value) { return read.contains(value); }))
      continue;
    for (const ValueId value : reads_of(node)) read.insert(value);
    kept.push_back(std::move(node));
  }
  std::ranges::reverse(kept);
  graph.nodes = std::move(kept);
}

bool is_only_read(const Node& node, const Aliases& aliases) {
  return std::ranges::none_of(results_of(node),
                              [&](ValueId value) { return aliases.may_be_written(value); });
}

// Drops each node for which `stand_in` gives an operand. The readers of its result read that.
template <typename StandIn>
void bypass_nodes(Graph& graph, const StandIn& stand_in) {
  Renaming renaming;
  std::vector<Graph*> graphs = graphs_in(graph);
  for (Graph* each : std::views::reverse(graphs)) {
    std::vector<Node> kept;
    for (Node& node : each->nodes) {
      renaming.apply(node);
      if (const Operand* replacement = stand_in(node)) {
        renaming.add(node.results[0], *replacement);
      } else {
        kept.push_back(std::move(node));
      }
    }
    each->nodes = std::move(kept);
    renaming.apply(each->outputs);
  }
}

// `needed` has what later nodes use, and gets what this one uses.
void mark_last_uses_in(Node& node, std::unordered_set<ValueId>& needed) {
  node.last_uses = reads_of(node);
  std::ranges::copy(results_of(node), std::back_inserter(node.last_uses));
  std::erase_if(node.last_uses, [&](ValueId value) { return !needed.insert(value).second; });
  for (Node& replaced : std::views::reverse(node.replaced)) mark_last_uses_in(replaced, needed);
}

}  // namespace

void remove_identities(Graph& graph, const Values& values) {
  const Aliases aliases(graph, values);
  bypass_nodes(graph, [&](const Node& node) {
    return returns_its_input(node) && is_only_read(node, aliases) ? node.operands.data() : nullptr;
  });
}

void relax_views(Graph& graph, const Values& values) {
  static const auto reshape = c10::Dispatcher::singleton().findSchemaOrThrow("aten::reshape", "");
  static const auto view = c10::Dispatcher::singleton().findSchemaOrThrow("aten::view", "");
  const Aliases aliases(graph, values);
  for (Graph* each : graphs_in(graph)) {
    for (Node& node : each->nodes) {
      if (node.handle == view && is_only_read(node, aliases)) node.handle = reshape;
    }
  }
}

void eliminate_dead_code(Graph& graph) {
  std::vector<Graph*> graphs = graphs_in(graph);
  for (Graph* each : std::views::reverse(graphs)) drop_unread(*each);
}

void fix_modes(Graph& graph, const std::vector<bool>& is_training) {
  bypass_nodes(graph, [&](Node& node) -> const Operand* {
    const bool training = is_training[node.layer()];
    if (node.in_eval && !training) return &*node.in_eval;
    node.in_eval.reset();
    for (Operand& operand : node.operands) {
      if (operand.kind == Operand::Kind::ByMode) operand = Operand(operand.items[training ? 0 : 1]);
    }
    return nullptr;
  });
  // After run_decompositions(), a buffer that has not changed is still written back.
  std::erase_if(graph.nodes, [](const Node& node) {
    return node.kind == Node::Kind::WriteState &&
           reads_of(node.operands[0]) == reads_of(node.operands[1]);
  });
}

Graph split_off_constants(Graph& graph, const std::vector<ValueId>& constants, Values& values,
                          bool fold) {
  const Aliases aliases(graph, values);
  std::vector<bool> is_constant(values.size());
  for (const ValueId value : constants) is_constant[value] = !aliases.may_be_written(value);
  const auto can_keep = [&](ValueId value) {
    return is_cheap_to_keep(values[value]) && !aliases.may_be_written(value) &&
           !aliases.may_escape(value);
  };
  Graph folded{.inputs = constants, .nodes = {}, .outputs = {}};
  std::set<ValueId> moved(constants.begin(), constants.end());
  std::vector<Node> rest;
  for (Node& node : graph.nodes) {
    const bool folds =
        fold && is_pure(node) &&
        std::ranges::all_of(reads_of(node), [&](ValueId value) { return is_constant[value]; }) &&
        std::ranges::all_of(results_of(node), can_keep) &&
        std::ranges::count(node.operands, Operand::Kind::ByMode, &Operand::kind) == 0;
    for (const ValueId value : folds ? results_of(node) : std::vector<ValueId>()) {
      is_constant[value] = true;
      moved.insert(value);
    }
    (folds ? folded.nodes : rest).push_back(std::move(node));
  }
  graph.nodes = std::move(rest);
  std::erase_if(graph.inputs, [&](ValueId value) { return moved.contains(value); });
  const std::vector<uint32_t> reads = count_reads(graph, values.size());
  for (const ValueId value : moved) {
    if (reads[value] == 0) continue;
    values[value].outlives_call = true;
    folded.outputs.push_back(Operand::reading(value));
    graph.inputs.push_back(value);
  }
  return folded;
}

void mark_last_uses(Graph& graph) {
  for (Graph* each : graphs_in(graph)) {
    const std::vector<ValueId> outputs = reads_of(each->outputs);
    std::unordered_set<ValueId> needed(outputs.begin(), outputs.end());
    for (Node& node : std::views::reverse(each->nodes)) {
      mark_last_uses_in(node, needed);
    }
    for (size_t i = 0; i < each->inputs.size(); ++i) {
      if (!needed.contains(each->inputs[i])) each->unread.push_back(i);
    }
  }
}

}  // namespace torchrig::detail
