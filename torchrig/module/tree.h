#pragma once

#include <string>
#include <vector>

#include "torchrig/module/parameters.h"

namespace torchrig::detail {

/// One walk of a module, depth first, in the order of Python's state_dict(). A submodule that is
/// registered twice is visited twice.
struct ModuleTree {
  struct Node {
    ModuleView module;
    std::string key;   ///< Its name in its parent.
    std::string name;  ///< Python's dotted name; empty for the root.
    size_t parent = 0;
    size_t depth = 0;
    bool is_leaf = true;
  };

  /// A place where a parameter or a buffer is registered.
  struct Slot {
    at::Tensor tensor;
    std::string key;
    std::string name;
    size_t node = 0;
    bool is_parameter = true;
    bool is_persistent = true;  ///< Whether it is in the state dict.
    size_t first = 0;  ///< The first slot with the same elements; its own index if it is that.
  };

  explicit ModuleTree(const ModuleView& root);

  /// One slot for each TensorImpl. Tensors that only share memory each have their own.
  std::vector<const Slot*> handles() const;

  /// The slots that have the same elements, for each set of two or more.
  std::vector<std::vector<const Slot*>> ties() const;

  /// For each slot, whether it is among those. A tie is trainable if any of its names is, and a
  /// buffer is among all, but neither trainable nor frozen.
  std::vector<bool> chosen(Only only) const;

  std::vector<std::pair<std::string, at::Tensor>> named_tensors() const;

  std::vector<Node> nodes;
  std::vector<Slot> slots;
};

}  // namespace torchrig::detail
