#pragma once

#include "torchrig/graph/graph.h"

namespace torchrig::detail {

/// Which of a program's tensors may share memory. Where it cannot tell, they may. The outermost
/// graph's inputs are taken to lie apart.
class Aliases {
 public:
  Aliases(const Graph& graph, const Values& values);

  /// Whether anything in the program may write to it.
  bool may_be_written(ValueId value) const { return written_[value]; }
  /// Whether it may be in the memory of an output.
  bool may_escape(ValueId value) const { return escaping_[value]; }
  /// For each value, whether it may share memory with one of these.
  std::vector<bool> aliases_of(std::vector<ValueId> some) const;

 private:
  using Edges = std::vector<std::vector<ValueId>>;

  void follow_inner_graphs(const Node& node, const Values& values);
  void add(const std::vector<ValueId>& views, const std::vector<ValueId>& bases,
           const Values& values);

  /// For each value those that it may be a view of, and the reverse. Past the values come hubs,
  /// through which many views have many bases.
  Edges bases_;
  Edges views_;
  std::vector<bool> written_;
  std::vector<bool> escaping_;
};

}  // namespace torchrig::detail
