#include "torchrig/graph/regions.h"

#include <map>
#include <set>

#include "torchrig/graph/operators.h"

namespace torchrig::detail {
namespace {

Node recomputed(std::span<Node> nodes, const std::vector<uint32_t>& reads, const Values& values) {
  RunBorder border(nodes, reads);
  Node region{.kind = Node::Kind::Recompute, .graphs = {{}}, .layers = nodes[0].layers};
  const auto is_kept = [&](ValueId value) {
    return values[value].outlives_call || !values[value].is_tensor;
  };
  region.kept =
      std::ranges::stable_partition(border.inputs, is_kept).begin() - border.inputs.begin();
  std::ranges::transform(border.inputs, std::back_inserter(region.operands), Operand::reading);
  Graph& inner = region.graphs[0];
  inner.inputs = border.inputs;
  std::ranges::move(nodes, std::back_inserter(inner.nodes));
  for (const ValueId value : border.outputs) {
    inner.outputs.push_back(Operand::reading(value));
    region.results.push_back({{value}});
  }
  return region;
}

void add_regions(Graph& graph, const std::vector<bool>& chosen, const std::vector<uint32_t>& reads,
                 const Values& values) {
  // Zero for a node in none.
  const auto region_of = [&](const Node& node) -> int64_t {
    if (node.kind == Node::Kind::WriteState || node.kind == Node::Kind::WriteInput) return 0;
    const auto found =
        std::ranges::find_if(node.layers, [&](uint32_t layer) { return chosen[layer]; });
    return found != node.layers.end() ? -1 - int64_t{*found} : int64_t{node.checkpoint};
  };
  std::vector<Node> nodes;
  for (auto first = graph.nodes.begin(); first != graph.nodes.end();) {
    const int64_t region = region_of(*first);
    if (region == 0) {
      for (Graph& inner : first->graphs) {
        if (first->kind != Node::Kind::Backward) add_regions(inner, chosen, reads, values);
      }
      nodes.push_back(std::move(*first++));
      continue;
    }
    const auto end = std::find_if(first, graph.nodes.end(),
                                  [&](const Node& node) { return region_of(node) != region; });
    nodes.push_back(recomputed({first, end}, reads, values));
    first = end;
  }
  graph.nodes = std::move(nodes);
}

}  // namespace

RunBorder::RunBorder(std::span<const Node> nodes, const std::vector<uint32_t>& reads) {
  std::set<ValueId> from_outside;
  std::map<ValueId, uint32_t> reads_inside;
  for (const Node& node : nodes) {
    for (const ValueId value : reads_of(node)) {
      if (reads_inside.contains(value)) {
        ++reads_inside[value];
      } else {
        from_outside.insert(value);
      }
    }
    for (const ValueId value : results_of(node)) reads_inside[value] = 0;
  }
  inputs.assign(from_outside.begin(), from_outside.end());
  for (const auto& [value, count] : reads_inside) {
    if (reads[value] > count) outputs.push_back(value);
  }
}

Graph take_tail(Graph& graph, size_t first, const std::vector<ValueId>& inputs,
                std::vector<Operand> outputs, const Values& values) {
  Graph tail{.inputs = inputs, .nodes = {}, .outputs = std::move(outputs)};
  std::set<ValueId> inside(inputs.begin(), inputs.end());
  std::set<ValueId> taken;
  const auto take = [&](const std::vector<ValueId>& reads) {
    for (const ValueId value : reads) {
      if (!inside.contains(value)) taken.insert(value);
    }
  };
  std::vector<Node> staying;
  for (Node& node : std::span(graph.nodes).subspan(first)) {
    const std::vector<ValueId> results = results_of(node);
    if (is_pure(node) &&
        std::ranges::none_of(results, [&](ValueId value) { return values[value].is_tensor; }) &&
        std::ranges::none_of(reads_of(node),
                             [&](ValueId value) { return inside.contains(value); })) {
      staying.push_back(std::move(node));
      continue;
    }
    take(reads_of(node));
    inside.insert(results.begin(), results.end());
    node.checkpoint = 0;
    tail.nodes.push_back(std::move(node));
  }
  take(reads_of(tail.outputs));
  tail.inputs.insert(tail.inputs.end(), taken.begin(), taken.end());
  graph.nodes.resize(first);
  std::ranges::move(staying, std::back_inserter(graph.nodes));
  return tail;
}

void add_recomputation(Graph& graph, const std::vector<bool>& chosen, const Values& values) {
  add_regions(graph, chosen, count_reads(graph, values.size()), values);
}

}  // namespace torchrig::detail
