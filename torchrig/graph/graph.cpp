#include "torchrig/graph/graph.h"

namespace torchrig::detail {

Operand* Node::argument(std::string_view name) {
  if (kind != Kind::Operator) return nullptr;
  const std::optional<int> index = op().schema().argumentIndexWithName(name);
  return index ? &operands[*index] : nullptr;
}

Node operator_node(const c10::OperatorHandle& op) {
  Node node{.handle = op};
  for (const c10::Argument& argument : op.schema().arguments())
    node.operands.push_back(Operand::of(argument.default_value().value_or(c10::IValue())));
  return node;
}

std::vector<ValueId> reads_of(const Operand& operand) {
  std::vector<ValueId> values;
  for_each_read(operand, [&](const Operand& read) { values.push_back(read.value); });
  return values;
}

std::vector<ValueId> reads_of(const std::vector<Operand>& operands) {
  std::vector<ValueId> values;
  for (const Operand& operand : operands)
    for_each_read(operand, [&](const Operand& read) { values.push_back(read.value); });
  return values;
}

std::vector<ValueId> reads_of(const Node& node) {
  std::vector<ValueId> values = reads_of(node.operands);
  if (node.in_eval && node.in_eval->reads_value()) values.push_back(node.in_eval->value);
  return values;
}

std::vector<ValueId> results_of(const Node& node) {
  std::vector<ValueId> values;
  for (const Result& result : node.results)
    values.insert(values.end(), result.values.begin(), result.values.end());
  return values;
}

void Renaming::add(const Result& old, const Operand& replacement) {
  if (old.values.size() == 1 && replacement.kind == Operand::Kind::Value)
    replacements_[old.values[0]] = replacement.value;
}

void Renaming::apply(Operand& operand) const {
  for_each_read(operand, [&](Operand& read) {
    if (const auto found = replacements_.find(read.value); found != replacements_.end())
      read.value = found->second;
  });
}

void Renaming::apply(std::vector<Operand>& operands) const {
  for (Operand& operand : operands) apply(operand);
}

void Renaming::apply(Node& node) const {
  apply(node.operands);
  if (node.in_eval) apply(*node.in_eval);
}

std::vector<uint32_t> count_reads(const Graph& graph, size_t value_count) {
  std::vector<uint32_t> counts(value_count);
  for (const Graph* each : graphs_in(graph)) {
    for (const Node& node : each->nodes) {
      for (const ValueId value : reads_of(node)) ++counts[value];
    }
    for (const ValueId value : reads_of(each->outputs)) ++counts[value];
  }
  return counts;
}

}  // namespace torchrig::detail
