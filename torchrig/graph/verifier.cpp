#include <unordered_set>

#include "torchrig/core/text.h"
#include "torchrig/graph/graph_text.h"

namespace torchrig::detail {
namespace {

bool is_well_formed(const Operand& operand) {
  return (operand.kind != Operand::Kind::ByMode || operand.items.size() == 2) &&
         std::ranges::all_of(operand.items, is_well_formed);
}

// `settings` operands come before those that the graphs take, and the last graph gives the results.
bool fits_its_graphs(const Node& node, size_t graphs, size_t settings) {
  return node.graphs.size() == graphs && node.results.size() == node.graphs.back().outputs.size() &&
         std::ranges::all_of(node.graphs, [&](const Graph& graph) {
           return graph.inputs.size() + settings == node.operands.size();
         });
}

// Whether it starts with two counts, of operands that follow the first `settings`.
bool has_counts(const Node& node, size_t settings) {
  const auto is_count = [&](size_t i) {
    return node.operands[i].constant.isInt() && node.count(i) < node.operands.size();
  };
  return node.operands.size() >= settings && is_count(0) && is_count(1) &&
         settings + node.count(0) + node.count(1) <= node.operands.size();
}

bool is_backward(const Node& node) {
  if (!has_counts(node, 3) || node.results.size() != node.count(0)) return false;
  if (node.graphs.empty()) return node.operands[2].constant.isString();
  return node.graphs.size() == 1 && node.graphs[0].outputs.size() == node.count(1) &&
         node.graphs[0].inputs.size() + node.count(1) + 3 == node.operands.size();
}

bool has_its_kinds_form(const Node& node) {
  switch (node.kind) {
    case Node::Kind::Operator:
      return node.graphs.empty() && node.operands.size() == node.op().schema().arguments().size() &&
             node.results.size() == node.op().schema().returns().size();
    case Node::Kind::Arithmetic:
      return node.graphs.empty() && node.function->takes(node.operands.size()) &&
             node.results.size() == 1;
    case Node::Kind::WriteState:
    case Node::Kind::WriteInput:
      return node.graphs.empty() && node.operands.size() == 2 && node.results.empty();
    case Node::Kind::Cond:
      return fits_its_graphs(node, 2, 1) && node.graphs[0].outputs.size() == node.results.size();
    case Node::Kind::While:
      return fits_its_graphs(node, 2, 0) && node.graphs[0].outputs.size() == 1 &&
             node.results.size() <= node.operands.size();
    case Node::Kind::GradMode:
      return fits_its_graphs(node, 1, 1);
    case Node::Kind::Autocast:
      return fits_its_graphs(node, 1, 4);
    case Node::Kind::Recompute:
      return fits_its_graphs(node, 1, 0) && node.kept <= node.operands.size();
    case Node::Kind::Scan:
      return fits_its_graphs(node, 1, 2) && has_counts(node, 2) && node.count(1) > 0 &&
             node.count(0) <= node.results.size();
    case Node::Kind::Backward:
      return is_backward(node);
    case Node::Kind::Transform:
      return node.graphs.empty() && !node.operands.empty() && node.operands[0].constant.isString();
  }
  return false;
}

}  // namespace

void verify(const Graph& graph, const Values& values) {
  for (const Graph* each : graphs_in(graph)) {
    std::unordered_set<ValueId> made;
    const auto make = [&](const std::vector<ValueId>& results) {
      for (const ValueId value : results) {
        if (value >= values.size() || !made.insert(value).second)
          fail("the graph makes a value twice, or one without a type");
      }
    };
    const auto read = [&](const std::vector<ValueId>& reads, const std::string& reader) {
      if (!std::ranges::all_of(reads, [&](ValueId value) { return made.contains(value); }))
        fail(reader, " reads a value before the graph has made it");
    };
    make(each->inputs);
    for (const Node& node : each->nodes) {
      if (!has_its_kinds_form(node) || !std::ranges::all_of(node.operands, is_well_formed))
        fail("the operands, results or graphs of ", name_of(node), " do not fit");
      read(reads_of(node), name_of(node));
      make(results_of(node));
    }
    read(reads_of(each->outputs), "an output");
  }
}

}  // namespace torchrig::detail
