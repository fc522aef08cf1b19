#include "torchrig/graph/aliases.h"

#include <numeric>

namespace torchrig::detail {
namespace {

bool is_aten(const Node& node) {
  return node.kind == Node::Kind::Operator && node.op().schema().name().starts_with("aten::");
}

// The schemas of the norms do not say that they update their statistics.
bool writes_to(const c10::Argument& argument) {
  return (argument.alias_info() != nullptr && argument.alias_info()->isWrite()) ||
         argument.name().starts_with("running_");
}

std::vector<ValueId> written_by(const Node& node) {
  if (node.kind == Node::Kind::WriteState || node.kind == Node::Kind::WriteInput)
    return reads_of({node.operands[0]});
  std::vector<Operand> written;
  for (size_t i = 0; node.kind == Node::Kind::Operator && i < node.operands.size(); ++i) {
    if (writes_to(node.op().schema().arguments()[i])) written.push_back(node.operands[i]);
  }
  return reads_of(written);
}

// What a node's results may be views of.
std::vector<ValueId> sources_of(const Node& node) {
  if (!is_aten(node)) {
    std::vector<ValueId> all = reads_of(node);
    for (const Graph& graph : node.graphs) {
      std::ranges::copy(graph.inputs, std::back_inserter(all));
      std::ranges::copy(reads_of(graph.outputs), std::back_inserter(all));
    }
    return all;
  }
  // A composite, such as dropout or einsum, may return its input without saying so.
  const bool is_composite =
      node.op().hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) ||
      node.calls("aten::_unsafe_view");
  std::vector<Operand> sources;
  if (node.in_eval) sources.push_back(*node.in_eval);
  for (size_t i = 0; i < node.operands.size(); ++i) {
    if (is_composite || node.op().schema().arguments()[i].alias_info() != nullptr)
      sources.push_back(node.operands[i]);
  }
  return reads_of(sources);
}

}  // namespace

Aliases::Aliases(Graph& graph, const Values& values)
    : parents_(values.size()), written_(values.size()), escaping_(values.size()) {
  std::iota(parents_.begin(), parents_.end(), 0);
  std::vector<ValueId> written;
  for (const Graph* each : graphs_in(graph)) {
    for (const Node& node : each->nodes) {
      std::ranges::copy(written_by(node), std::back_inserter(written));
      std::vector<ValueId> together = results_of(node);
      std::erase_if(together, [&](ValueId value) { return !values[value].is_tensor; });
      if (together.empty() && node.graphs.empty()) continue;
      std::ranges::copy_if(sources_of(node), std::back_inserter(together),
                           [&](ValueId value) { return values[value].is_tensor; });
      for (const ValueId value : together) parents_[set_of(value)] = set_of(together[0]);
    }
  }
  for (const ValueId value : written) written_[set_of(value)] = true;
  for (const ValueId value : reads_of(graph.outputs)) escaping_[set_of(value)] = true;
}

ValueId Aliases::set_of(ValueId value) const {
  while (parents_[value] != value) value = parents_[value] = parents_[parents_[value]];
  return value;
}

bool is_pure(const Node& node) {
  return node.kind == Node::Kind::Arithmetic ||
         (is_aten(node) && !node.in_eval && !results_of(node).empty() &&
          !node.op().hasTag(at::Tag::nondeterministic_seeded) &&
          !node.op().schema().name().starts_with("aten::_functional_") && written_by(node).empty());
}

}  // namespace torchrig::detail
