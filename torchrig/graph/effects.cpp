#include "torchrig/graph/effects.h"

#include "torchrig/graph/aliases.h"
#include "torchrig/graph/operators.h"

namespace torchrig::detail {

std::vector<bool> written_inputs(const Graph& graph, const Values& values) {
  const Aliases aliases(graph, values);
  std::vector<bool> written;
  written.reserve(graph.inputs.size());
  for (const ValueId input : graph.inputs) written.push_back(aliases.may_be_written(input));
  return written;
}

std::vector<size_t> order_of_use(const Graph& graph) {
  std::unordered_map<ValueId, size_t> unused;
  for (size_t i = 0; i < graph.inputs.size(); ++i) unused.emplace(graph.inputs[i], i);
  std::vector<size_t> order;
  const auto use = [&](const std::vector<ValueId>& values) {
    for (const ValueId value : values) {
      if (const auto entry = unused.extract(value)) order.push_back(entry.mapped());
    }
  };
  for (const Node& node : graph.nodes) {
    if (node.graphs.size() == 1 && node.kind != Node::Kind::Backward) {
      const auto given = std::span(node.operands).last(node.graphs[0].inputs.size());
      for (const size_t i : order_of_use(node.graphs[0])) use(reads_of(given[i]));
    }
    use(reads_of(node));
  }
  use(reads_of(graph.outputs));
  return order;
}

bool depends_on_strides(const Graph& graph, const Values& values) {
  const Aliases aliases(graph, values);
  for (const Graph* each : graphs_in(graph)) {
    for (const Node& node : each->nodes) {
      if (node.kind != Node::Kind::Operator) continue;
      const OperatorTraits traits = traits_of(node);
      // The strides decide whether these copy, and so where a write goes.
      const bool may_copy = traits.memory == OperatorTraits::Memory::Anywhere ||
                            has_word("contiguous flatten reshape reshape_as to", traits.name);
      if (traits.reads_strides ||
          (may_copy && std::ranges::any_of(results_of(node), [&](ValueId result) {
             return aliases.may_be_written(result);
           })))
        return true;
    }
  }
  return false;
}

}  // namespace torchrig::detail
