#pragma once

#include "torchrig/graph/graph.h"

namespace torchrig::detail {

/// Which of a program's values may share memory. Where it cannot tell, they may.
class Aliases {
 public:
  Aliases(Graph& graph, const Values& values);

  /// Whether anything in the program may write to it.
  bool may_be_written(ValueId value) const { return written_[set_of(value)]; }
  /// Whether the caller may get it.
  bool may_escape(ValueId value) const { return escaping_[set_of(value)]; }

 private:
  ValueId set_of(ValueId value) const;

  // A forest of disjoint sets. The flags are those of its roots.
  mutable std::vector<ValueId> parents_;
  std::vector<bool> written_;
  std::vector<bool> escaping_;
};

/// Whether a node's results depend on its operands alone, and it does nothing but make them.
bool is_pure(const Node& node);

}  // namespace torchrig::detail
