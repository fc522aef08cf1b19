#include "torchrig/graph/aliases.h"

#include "torchrig/graph/operators.h"

namespace torchrig::detail {
namespace {

// For the operators that only sometimes give a view. A conversion between floating dtypes may be
// none, once the module has been cast.
bool is_sure_to_copy(const Node& node, const Values& values) {
  if (node.calls("aten::einsum")) return node.operands[1].items.size() > 1;
  if (!node.calls("aten::to") && !node.calls("aten::type_as")) return false;
  if (const Operand* copy = node.argument("copy"); copy != nullptr && copy->constant == true)
    return true;
  const std::vector<ValueId> results = results_of(node);
  if (!node.operands[0].reads_value() || results.empty()) return false;
  const ValueInfo& from = values[node.operands[0].value];
  const ValueInfo& to = values[results[0]];
  return from.is_typed() && to.is_typed() &&
         at::isFloatingType(from.dtype) != at::isFloatingType(to.dtype);
}

// What a node's results may be views of.
std::vector<ValueId> bases_of(const Node& node, const Values& values) {
  const OperatorTraits::Memory memory = traits_of(node).memory;
  if (memory == OperatorTraits::Memory::Anywhere) return reads_of(node);
  std::vector<Operand> bases;
  if (node.in_eval) bases.push_back(*node.in_eval);
  for (size_t i = 0; i < node.operands.size() && !is_sure_to_copy(node, values); ++i) {
    const bool returns_alias =
        std::ranges::any_of(node.op().schema().returns(), &c10::Argument::alias_info);
    if ((i == 0 && memory == OperatorTraits::Memory::InFirst) ||
        (returns_alias && node.op().schema().arguments()[i].alias_info() != nullptr))
      bases.push_back(node.operands[i]);
  }
  return reads_of(bases);
}

// Marks what can be reached from `start`, and returns those values.
std::vector<ValueId> reach(std::vector<ValueId> start,
                           const std::vector<std::vector<ValueId>>& edges,
                           std::vector<bool>& marks) {
  marks.assign(edges.size(), false);
  for (const ValueId value : start) marks[value] = true;
  for (size_t i = 0; i < start.size(); ++i) {
    for (const ValueId next : edges[start[i]]) {
      if (!marks[next]) start.push_back(next);
      marks[next] = true;
    }
  }
  return start;
}

}  // namespace

Aliases::Aliases(const Graph& graph, const Values& values)
    : bases_(values.size()), views_(values.size()) {
  std::vector<ValueId> written;
  for (const Graph* each : graphs_in(graph)) {
    for (const Node& node : each->nodes) {
      const std::vector<ValueId> targets = written_by(node);
      written.insert(written.end(), targets.begin(), targets.end());
      if (!node.graphs.empty() || node.kind == Node::Kind::Backward) {
        follow_inner_graphs(node, values);
        continue;
      }
      add(results_of(node), bases_of(node, values), values);
      // As set_() does, it may point what it writes to at another argument.
      if (const OperatorTraits traits = traits_of(node); traits.is_known && traits.reads_strides)
        add(targets, reads_of(node), values);
    }
  }
  written_ = aliases_of(std::move(written));
  escaping_ = aliases_of(reads_of(graph.outputs));
}

void Aliases::follow_inner_graphs(const Node& node, const Values& values) {
  const bool runs_once = node.kind == Node::Kind::Cond || node.kind == Node::Kind::GradMode ||
                         node.kind == Node::Kind::Autocast || node.kind == Node::Kind::Recompute;
  for (size_t i = 0; node.kind == Node::Kind::Backward && i < node.results.size(); ++i)
    add(node.results[i].values, reads_of(node.operands[3 + i]), values);
  for (const Graph& inner : node.graphs) {
    if (!runs_once) {
      std::vector<ValueId> bases = reads_of(node);
      std::ranges::copy(reads_of(inner.outputs), std::back_inserter(bases));
      add(inner.inputs, bases, values);
      if (node.kind != Node::Kind::Backward) add(results_of(node), bases, values);
      continue;
    }
    const auto given = std::span(node.operands).last(inner.inputs.size());
    for (size_t i = 0; i < given.size(); ++i) add({inner.inputs[i]}, reads_of(given[i]), values);
    for (size_t i = 0; i < node.results.size(); ++i)
      add(node.results[i].values, reads_of(inner.outputs[i]), values);
  }
}

void Aliases::add(const std::vector<ValueId>& views, const std::vector<ValueId>& bases,
                  const Values& values) {
  if (views.empty() || bases.empty()) return;
  const ValueId hub = bases_.size();
  bases_.emplace_back();
  views_.emplace_back();
  const auto link = [&](ValueId view, ValueId base) {
    bases_[view].push_back(base);
    views_[base].push_back(view);
  };
  for (const ValueId view : views) {
    if (values[view].is_tensor) link(view, hub);
  }
  for (const ValueId base : bases) {
    if (values[base].is_tensor) link(hub, base);
  }
}

std::vector<bool> Aliases::aliases_of(std::vector<ValueId> some) const {
  std::vector<bool> marks;
  reach(reach(std::move(some), bases_, marks), views_, marks);
  return marks;
}

}  // namespace torchrig::detail
