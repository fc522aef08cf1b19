#include "torchrig/exported/lost_gradients.h"

#include "torchrig/core/text.h"
#include "torchrig/graph/regions.h"

namespace torchrig::detail {
namespace {

bool is_no_grad(const Node& node) {
  return node.kind == Node::Kind::GradMode && node.operands[0].is_zero();
}

// The least that any of its operators shows.
Origin::Function function_around(const Graph& graph, const Values& values) {
  std::optional<Origin::Function> least;
  for (const Node& node : graph.nodes) {
    if (std::ranges::any_of(results_of(node),
                            [&](ValueId value) { return values[value].is_tensor; }))
      least = std::min(least.value_or(node.origin.function), node.origin.function);
  }
  return least.value_or(Origin::Function::No);
}

// A no_grad inside a Function ends in the no_grad that the Function runs in, which export takes for
// the start of another region. So all regions that follow it are in doubt.
std::vector<bool> nodes_of_functions(const Graph& graph, const Values& values) {
  std::vector<bool> marks;
  bool has_leaked = false;
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    const Node& node = graph.nodes[i];
    if (!is_no_grad(node)) {
      // Autograd views so an input that a Function returns as it is.
      const bool views_itself = node.calls("aten::view_as") && reads_of(node).size() == 2 &&
                                node.operands[0].value == node.operands[1].value;
      marks.push_back(views_itself ||
                      (node.graphs.empty() && node.origin.function != Origin::Function::No));
      continue;
    }
    const Origin::Function function = function_around(node.graphs[0], values);
    has_leaked = has_leaked || (function != Origin::Function::No && i + 1 < graph.nodes.size() &&
                                is_no_grad(graph.nodes[i + 1]));
    marks.push_back(has_leaked || function == Origin::Function::Certain);
  }
  return marks;
}

// A node that gives the results of `run` again, as new values that `renaming` gets.
Node guard_after(std::span<const Node> run, const std::vector<uint32_t>& reads, Values& values,
                 const Layers& layers, Renaming& renaming) {
  RunBorder border(run, reads);
  const auto has_no_gradient = [&](ValueId value) {
    const at::ScalarType dtype = values[value].dtype;
    return !values[value].is_tensor || !(at::isFloatingType(dtype) || at::isComplexType(dtype));
  };
  std::erase_if(border.inputs, has_no_gradient);
  std::erase_if(border.outputs, has_no_gradient);
  const std::string error = concat(
      "The exported program has lost the backward() of a torch.autograd.Function, or of reentrant "
      "checkpointing, in ",
      layers.describe(run[0].layer()),
      ". Export it with torchrig.export(), which keeps them. If the gradient of its forward() is "
      "the "
      "right one, set ExportedOptions::use_graph_gradients.");
  Node guard{.kind = Node::Kind::Backward,
             .operands = {Operand::of(std::ssize(border.outputs)),
                          Operand::of(std::ssize(border.inputs)), Operand::of(error)},
             .layers = run[0].layers};
  for (const ValueId output : border.outputs) {
    guard.operands.push_back(Operand::reading(output));
    guard.results.push_back({{static_cast<ValueId>(values.size())}});
    renaming.add({{output}}, Operand::reading(values.size()));
    values.push_back(values[output]);
  }
  std::ranges::transform(border.inputs, std::back_inserter(guard.operands), Operand::reading);
  return guard;
}

void guard_in(Graph& graph, const std::vector<uint32_t>& reads, Values& values,
              const Layers& layers, bool accept) {
  const std::vector<bool> marks = nodes_of_functions(graph, values);
  Renaming renaming;
  std::vector<Node> nodes;
  for (size_t i = 0, start = 0; i < marks.size(); ++i) {
    if (marks[i] && (i == 0 || !marks[i - 1])) start = nodes.size();
    Node& node = nodes.emplace_back(std::move(graph.nodes[i]));
    renaming.apply(node);
    if (is_no_grad(node)) {
      if (marks[i] && accept) node.operands[0] = Operand::of({});
    } else {
      for (Graph& inner : node.graphs) guard_in(inner, reads, values, layers, accept);
    }
    if (accept || !marks[i] || (i + 1 < marks.size() && marks[i + 1])) continue;
    Node guard = guard_after(std::span(nodes).subspan(start), reads, values, layers, renaming);
    if (!guard.results.empty()) nodes.push_back(std::move(guard));
  }
  graph.nodes = std::move(nodes);
  renaming.apply(graph.outputs);
}

}  // namespace

void guard_lost_gradients(Graph& graph, Values& values, const Layers& layers, bool accept) {
  guard_in(graph, count_reads(graph, values.size()), values, layers, accept);
}

}  // namespace torchrig::detail
