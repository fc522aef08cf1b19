#pragma once

#include "torchrig/core/scope.h"
#include "torchrig/graph/graph.h"

namespace torchrig::detail {

/// Finds who makes and who reads the values of a graph's own nodes, and puts fused nodes in place
/// of groups of them. The nodes stay as they are until finish().
class Rewriter : Immovable {
 public:
  /// The fused node is in the layer of the first.
  using Group = std::vector<const Node*>;

  Rewriter(Graph& graph, const Values& values);

  const std::vector<Node>& nodes() const { return graph_.nodes; }
  const ValueInfo& info(ValueId value) const { return values_[value]; }
  /// Whether it reads a dense float32 tensor, of `dims` dimensions unless that is negative.
  bool is_float(const Operand& operand, int64_t dims = -1) const;
  /// Whether it is an operator that is in no group yet, and has one result.
  bool is_free(const Node& node) const;

  /// The free node that makes the operand, if `reader` alone reads it, and nothing writes between.
  const Node* private_producer(const Operand& operand, const Node& reader) const;
  /// The free node that alone reads the result, if nothing writes between the two.
  const Node* sole_reader(const Node& node) const;
  bool is_read_only_by(const Node& node, const Group& group) const;
  bool nothing_writes_between(const Node& first, const Node& last) const;
  /// Whether the operand has its value before that node runs.
  bool is_made_before(const Operand& operand, const Node& node) const;

  /// `fused` takes the place of the group's last node, and gives that one's result.
  void replace(Node fused, Group group);
  /// `fused` takes the place of the first, and gives the results of all as a list.
  void join(Node fused, const Group& group);
  /// Changes the graph.
  void finish();

 private:
  size_t index_of(const Node& node) const { return &node - graph_.nodes.data(); }
  void put(Node fused, Group group, const Node& place);

  Graph& graph_;
  const Values& values_;
  /// By value. An output has a null reader.
  std::vector<const Node*> producers_;
  std::vector<Group> readers_;
  /// By node: how many before it may write.
  std::vector<size_t> writers_before_;
  std::vector<bool> is_taken_;
  std::unordered_map<size_t, Node> fused_;
};

/// The one value that a node makes.
inline ValueId result_of(const Node& node) {
  return node.results[0].values[0];
}

inline bool reads_result_of(const Operand& operand, const Node& node) {
  return operand.kind == Operand::Kind::Value && operand.value == result_of(node);
}

}  // namespace torchrig::detail
