#pragma once

#include <span>

#include <ATen/core/ivalue.h>

#include "torchrig/io/pt2_archive.h"

namespace torchrig::detail {

/// How tensors and numbers nest in a program's inputs or outputs: PyTorch's TreeSpec. A class with
/// named fields, such as a Hugging Face output, counts as a dict, and a named tuple as a tuple.
struct Structure {
  enum class Kind : uint8_t { Leaf, Tuple, List, Dict };

  /// `named_tuples` has the fields of each class of them.
  static Structure parse(const std::string& text, const Json& named_tuples,
                         const Pt2Archive& archive);

  /// Appends the dotted name of each leaf, given the name of the whole.
  void name_leaves(const std::string& name, std::vector<std::string>& names) const;
  /// Appends the leaves of `value`. Throws if it nests in another way.
  void flatten(const c10::IValue& value, const std::string& name,
               std::vector<c10::IValue>& leaves) const;
  /// Takes its leaves from the front of `leaves`.
  c10::IValue build(std::span<c10::IValue>& leaves) const;

  Kind kind = Kind::Leaf;
  std::vector<Structure> children = {};
  /// One for each child: a dict's key, a field's name, or else its index.
  std::vector<c10::IValue> keys = {};
  size_t leaf_count = 1;
};

}  // namespace torchrig::detail
