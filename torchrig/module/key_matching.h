#pragma once

#include "torchrig/io/stored_tensor.h"
#include "torchrig/module/state_dict.h"
#include "torchrig/module/tree.h"

namespace torchrig::detail {

/// Named values that could go into a module.
struct Offer {
  std::string origin;  ///< Starts each error.
  std::vector<TensorInfo> tensors;
  std::function<bool(size_t, size_t)> same_values;
  std::vector<std::string> sections = {};
  std::vector<std::string> notes = {};
};

/// Which of the offered tensors goes into which slot, and what was left over on either side.
struct KeyMatch {
  struct Pair {
    const ModuleTree::Slot* slot;  ///< The first slot of its tie.
    size_t source;
    bool transposed;
  };
  std::vector<Pair> pairs;
  LoadReport report;
};

/// Decides which value goes where, or throws one error that lists all that is wrong.
KeyMatch match_keys(const ModuleTree& tree, const Offer& offer, const LoadOptions& options);

/// The same for a file: each slot to fill, with its values in the slot's own shape.
std::vector<std::pair<const ModuleTree::Slot*, StoredTensor>> match_file(
    const ModuleTree& tree, const std::filesystem::path& path, const LoadOptions& options,
    LoadReport& report);

/// Whether one of the patterns is the name, a module above it, or matches it through `*`.
bool is_listed(const std::vector<std::string>& patterns, const std::string& name);

}  // namespace torchrig::detail
