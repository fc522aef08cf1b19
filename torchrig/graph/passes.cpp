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

Node recomputed(std::span<Node> nodes, const std::vector<uint32_t>& reads, const Values& values) {
  Node region{.kind = Node::Kind::Recompute, .graphs = {{}}, .layers = nodes[0].layers};
  Graph& inner = region.graphs[0];
  std::set<ValueId> inputs;
  std::map<ValueId, uint32_t> reads_inside;
  for (Node& node : nodes) {
    for (const ValueId value : reads_of(node)) {
      if (reads_inside.contains(value)) {
        ++reads_inside[value];
      } else {
        inputs.insert(value);
      }
    }
    for (const ValueId value : results_of(node)) reads_inside[value] = 0;
    inner.nodes.push_back(std::move(node));
  }
  inner.inputs.assign(inputs.begin(), inputs.end());
  region.kept =
      std::ranges::stable_partition(
          inner.inputs,
          [&](ValueId value) { return values[value].outlives_call || !values[value].is_tensor; })
          .begin() -
      inner.inputs.begin();
  std::ranges::transform(inner.inputs, std::back_inserter(region.operands), Operand::reading);
  for (const auto& [value, count] : reads_inside) {
    if (reads[value] == count) continue;
    inner.outputs.push_back(Operand::reading(value));
    region.results.push_back({{value}});
  }
  return region;
}

void add_regions(Graph& graph, const std::vector<bool>& chosen, const std::vector<uint32_t>& reads,
                 const Values& values) {
  const auto chosen_layer = [&](const Node& node) {
    const auto found =
        std::ranges::find_if(node.layers, [&](uint32_t layer) { return chosen[layer]; });
    const bool is_write =
        node.kind == Node::Kind::WriteState || node.kind == Node::Kind::WriteInput;
    return found == node.layers.end() || is_write ? std::nullopt : std::optional(*found);
  };
  std::vector<Node> nodes;
  for (auto first = graph.nodes.begin(); first != graph.nodes.end();) {
    const auto layer = chosen_layer(*first);
    if (!layer) {
      for (Graph& inner : first->graphs) add_regions(inner, chosen, reads, values);
      nodes.push_back(std::move(*first++));
      continue;
    }
    const auto end = std::find_if(first, graph.nodes.end(),
                                  [&](const Node& node) { return chosen_layer(node) != layer; });
    nodes.push_back(recomputed({first, end}, reads, values));
    first = end;
  }
  graph.nodes = std::move(nodes);
}

}  // namespace

void eliminate_dead_code(Graph& graph, const Values& values) {
  static const auto reshape = c10::Dispatcher::singleton().findSchemaOrThrow("aten::reshape", "");
  static const auto view = c10::Dispatcher::singleton().findSchemaOrThrow("aten::view", "");
  const Aliases aliases(graph, values);
  const auto is_only_read = [&](const Node& node) {
    return std::ranges::none_of(results_of(node),
                                [&](ValueId value) { return aliases.may_be_written(value); });
  };
  Renaming renaming;
  std::vector<Graph*> graphs = graphs_in(graph);
  for (Graph* each : std::views::reverse(graphs)) {
    std::vector<Node> kept;
    for (Node& node : each->nodes) {
      renaming.apply(node);
      // It asserts the dtype and device at export, which autocast and move_to() may change.
      if (node.calls("aten::_assert_tensor_metadata")) continue;
      if (returns_its_input(node) && is_only_read(node)) {
        renaming.add(node.results[0], node.operands[0]);
        continue;
      }
      // The exporter leaves out a contiguous() that its example did not need. Other strides, from
      // the caller or from another device's kernels, do.
      if (node.handle == view && is_only_read(node)) node.handle = reshape;
      kept.push_back(std::move(node));
    }
    each->nodes = std::move(kept);
    renaming.apply(each->outputs);
    drop_unread(*each);
  }
}

Graph fold_constants(Graph& graph, const std::vector<ValueId>& constants, Values& values) {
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
        is_pure(node) &&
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

void recompute_layers(Graph& graph, const std::vector<bool>& chosen, const Values& values) {
  add_regions(graph, chosen, count_reads(graph, values.size()), values);
}

void mark_last_uses(Graph& graph) {
  for (Graph* each : graphs_in(graph)) {
    const std::vector<ValueId> outputs = reads_of(each->outputs);
    std::unordered_set<ValueId> needed(outputs.begin(), outputs.end());
    for (Node& node : std::views::reverse(each->nodes)) {
      node.last_uses = reads_of(node);
      std::ranges::copy(results_of(node), std::back_inserter(node.last_uses));
      std::erase_if(node.last_uses, [&](ValueId value) { return !needed.insert(value).second; });
    }
    for (size_t i = 0; i < each->inputs.size(); ++i) {
      if (!needed.contains(each->inputs[i])) each->unread.push_back(i);
    }
  }
}

}  // namespace torchrig::detail
