#include "torchrig/inference/simplification.h"

#include "torchrig/graph/aliases.h"
#include "torchrig/graph/operators.h"

namespace torchrig::detail {
namespace {

bool are_plain_reads(std::span<const Operand> operands) {
  return std::ranges::count(operands, Operand::Kind::Value, &Operand::kind) == std::ssize(operands);
}

bool is_inlined(const Node& node) {
  if (node.kind != Node::Kind::Recompute && node.kind != Node::Kind::GradMode) return false;
  const Graph& inner = node.graphs[0];
  return are_plain_reads(std::span(node.operands).last(inner.inputs.size())) &&
         are_plain_reads(inner.outputs) &&
         (node.kind == Node::Kind::Recompute || node.operands[0].is_zero() ||
          node.operands[0].is_none());
}

void inline_regions(std::vector<Node> nodes, Renaming& renaming, std::vector<Node>& kept) {
  for (Node& node : nodes) {
    renaming.apply(node);
    if (node.kind == Node::Kind::Backward &&
        are_plain_reads(std::span(node.operands).subspan(3, node.results.size()))) {
      for (size_t i = 0; i < node.results.size(); ++i)
        renaming.add(node.results[i], node.operands[3 + i]);
    } else if (is_inlined(node)) {
      Graph& inner = node.graphs[0];
      const auto given = std::span(node.operands).last(inner.inputs.size());
      for (size_t i = 0; i < given.size(); ++i) renaming.add({{inner.inputs[i]}}, given[i]);
      inline_regions(std::move(inner.nodes), renaming, kept);
      renaming.apply(inner.outputs);
      for (size_t i = 0; i < node.results.size(); ++i)
        renaming.add(node.results[i], inner.outputs[i]);
    } else {
      kept.push_back(std::move(node));
    }
  }
}

bool is_unset_or_absent(const Node& node, std::string_view name) {
  const Operand* argument = node.argument(name);
  return argument == nullptr || argument->is_none();
}

bool converts_nothing(const Node& node, const Values& values) {
  if (!node.calls("aten::to") && !node.calls("aten::type_as")) return false;
  const std::vector<ValueId> results = results_of(node);
  const Operand* copy = node.argument("copy");
  const Operand* device = node.argument("device");
  return results.size() == 1 && node.operands[0].kind == Operand::Kind::Value &&
         values[results[0]].dtype == at::kFloat &&
         values[node.operands[0].value].dtype == at::kFloat &&
         (copy == nullptr || copy->is_zero()) && is_unset_or_absent(node, "memory_format") &&
         (is_unset_or_absent(node, "device") || device->kind == Operand::Kind::Device);
}

bool makes_new_memory(const Node& node) {
  return traits_of(node).memory == OperatorTraits::Memory::Declared &&
         std::ranges::none_of(node.op().schema().returns(), &c10::Argument::alias_info);
}

}  // namespace

void remove_training(Graph& graph, const Values& values) {
  Renaming renaming;
  std::vector<Node> flat;
  inline_regions(std::exchange(graph.nodes, {}), renaming, flat);
  renaming.apply(graph.outputs);
  for (Node& node : flat) {
    renaming.apply(node);
    if (converts_nothing(node, values)) {
      renaming.add(node.results[0], node.operands[0]);
    } else if (!node.calls("aten::_assert_tensor_metadata") || !is_unset_or_absent(node, "size") ||
               !is_unset_or_absent(node, "stride")) {
      graph.nodes.push_back(std::move(node));
    }
  }
  renaming.apply(graph.outputs);
}

void make_out_of_place(Graph& graph, const Values& values) {
  const std::vector<uint32_t> reads = count_reads(graph, values.size());
  std::vector<bool> is_new(values.size());
  for (Node& node : graph.nodes) {
    if (node.kind != Node::Kind::Operator) continue;
    const std::string& name = node.op().schema().name();
    const std::vector<ValueId> read = reads_of(node);
    if (name.ends_with('_') && !read.empty() && node.operands[0].kind == Operand::Kind::Value &&
        is_new[read[0]] && reads[read[0]] == 1 &&
        has_word(
            "abs add clamp div elu gelu hardsigmoid hardswish hardtanh leaky_relu mul neg relu "
            "relu6 sigmoid silu sub tanh",
            traits_of(node).name) &&
        std::ranges::all_of(read,
                            [&](ValueId value) { return values[value].dtype == at::kFloat; })) {
      const auto plain = c10::Dispatcher::singleton().findSchema(
          {name.substr(0, name.size() - 1), node.op().schema().overload_name()});
      if (plain && plain->schema().arguments().size() == node.operands.size()) node.handle = plain;
    }
    const bool is_fresh = makes_new_memory(node);
    for (const ValueId value : results_of(node)) is_new[value] = is_fresh;
  }
  static const auto reshape = c10::Dispatcher::singleton().findSchemaOrThrow("aten::reshape", "");
  const Aliases aliases(graph, values);
  for (Node& node : graph.nodes) {
    if (node.calls("aten::_unsafe_view") && !node.results[0].values.empty() &&
        !aliases.may_be_written(node.results[0].values[0]))
      node.handle = reshape;
  }
}

}  // namespace torchrig::detail
