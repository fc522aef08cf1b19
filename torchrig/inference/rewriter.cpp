#include "torchrig/inference/rewriter.h"

#include "torchrig/graph/operators.h"

namespace torchrig::detail {

Rewriter::Rewriter(Graph& graph, const Values& values)
    : graph_(graph),
      values_(values),
      producers_(values.size()),
      readers_(values.size()),
      writers_before_{0},
      is_taken_(graph.nodes.size()) {
  for (const Node& node : graph.nodes) {
    for (const ValueId value : reads_of(node)) readers_[value].push_back(&node);
    for (const ValueId value : results_of(node)) producers_[value] = &node;
    const bool may_write = node.kind != Node::Kind::Arithmetic &&
                           (!traits_of(node).is_known || !written_by(node).empty());
    writers_before_.push_back(writers_before_.back() + (may_write ? 1 : 0));
  }
  for (const ValueId value : reads_of(graph.outputs)) readers_[value].push_back(nullptr);
}

bool Rewriter::is_float(const Operand& operand, int64_t dims) const {
  if (operand.kind != Operand::Kind::Value) return false;
  const ValueInfo& value = values_[operand.value];
  return value.is_tensor && value.dtype == at::kFloat &&
         value.strides.size() == value.sizes.size() &&
         (dims < 0 || std::ssize(value.sizes) == dims);
}

bool Rewriter::is_free(const Node& node) const {
  return !is_taken_[index_of(node)] && node.kind == Node::Kind::Operator &&
         node.results.size() == 1 && node.results[0].values.size() == 1 && !node.results[0].is_list;
}

bool Rewriter::nothing_writes_between(const Node& first, const Node& last) const {
  return writers_before_[index_of(first)] == writers_before_[index_of(last)];
}

bool Rewriter::is_read_only_by(const Node& node, const Group& group) const {
  const Group& readers = readers_[result_of(node)];
  return !readers.empty() && std::ranges::all_of(readers, [&](const Node* reader) {
    return std::ranges::count(group, reader) > 0 && nothing_writes_between(node, *reader);
  });
}

const Node* Rewriter::private_producer(const Operand& operand, const Node& reader) const {
  const Node* node = operand.kind == Operand::Kind::Value ? producers_[operand.value] : nullptr;
  return node != nullptr && is_free(*node) && sole_reader(*node) == &reader ? node : nullptr;
}

const Node* Rewriter::sole_reader(const Node& node) const {
  const Group& readers = readers_[result_of(node)];
  const Node* reader = readers.size() == 1 ? readers[0] : nullptr;
  return reader != nullptr && is_free(*reader) && nothing_writes_between(node, *reader) ? reader
                                                                                        : nullptr;
}

bool Rewriter::is_made_before(const Operand& operand, const Node& node) const {
  return !operand.reads_value() || producers_[operand.value] == nullptr ||
         producers_[operand.value] < &node;
}

void Rewriter::replace(Node fused, Group group) {
  const Node& last = *std::ranges::max(group);
  fused.results = last.results;
  put(std::move(fused), std::move(group), last);
}

void Rewriter::join(Node fused, const Group& group) {
  fused.results = {{.is_list = true}};
  for (const Node* node : group) fused.results[0].values.push_back(result_of(*node));
  put(std::move(fused), group, *group[0]);
}

void Rewriter::put(Node fused, Group group, const Node& place) {
  fused.layers = group[0]->layers;
  fused.checkpoint = group[0]->checkpoint;
  std::ranges::sort(group);
  for (const Node* node : group) {
    is_taken_[index_of(*node)] = true;
    fused.replaced.push_back(*node);
  }
  fused_.emplace(index_of(place), std::move(fused));
}

void Rewriter::finish() {
  std::vector<Node> kept;
  for (size_t i = 0; i < graph_.nodes.size(); ++i) {
    if (!is_taken_[i]) kept.push_back(std::move(graph_.nodes[i]));
    if (auto entry = fused_.extract(i)) kept.push_back(std::move(entry.mapped()));
  }
  graph_.nodes = std::move(kept);
}

}  // namespace torchrig::detail
