#pragma once

#include <unordered_set>

#include "torchrig/io/contents.h"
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
  /// Names that count as if they were in LoadOptions::skip.
  std::unordered_set<std::string> left_out = {};
  /// For each tensor, if not empty: whether the module may lack it.
  std::vector<bool> incidental = {};
  std::vector<Unreadable> unreadable = {};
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

/// Each slot to fill, with its values in the slot's own shape.
using FileMatch = std::vector<std::pair<const ModuleTree::Slot*, StoredTensor>>;

/// The same for a file. Slots whose names are in `left_out` get nothing, and are not missing.
FileMatch match_file(const ModuleTree& tree, const TensorFile& whole_file,
                     const LoadOptions& options, LoadReport& report,
                     const std::unordered_set<std::string>& left_out = {});

/// Verifies the values, gives the slots memory if they have none, and reads into it.
void read_into_module(const ModuleTree& tree, const FileMatch& match);

/// Whether one of the patterns is the name, a module above it, or matches it through `*`.
bool is_listed(const std::vector<std::string>& patterns, const std::string& name);

}  // namespace torchrig::detail
