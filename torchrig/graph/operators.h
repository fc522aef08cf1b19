#pragma once

#include <torch/library.h>

#include "torchrig/graph/graph.h"

namespace torchrig::detail {

/// What is known of an operator. The defaults are the worst that it may do. What it writes to is
/// not among them, since its schema must say so for PyTorch to export it.
struct OperatorTraits {
  /// Where its results may lie.
  enum class Memory : uint8_t {
    Anywhere,  ///< In that of any argument.
    InFirst,   ///< In that of its first argument, or in new memory.
    Declared,  ///< In new memory, unless its schema names an argument.
  };
  /// Which elements of the arguments each element of a result depends on.
  enum class Dims : uint8_t {
    Unknown,
    Blind,      ///< On none: it reads only sizes, and treats all places alike.
    Pointwise,  ///< On those at its own place, after broadcasting.
    Reshape,    ///< On the one with the same row-major index.
    Permute,
    AlongDim,   ///< On those that differ from it only in `dim`, which it keeps or drops.
    AroundDim,  ///< As those of stack, gather and scatter.
    Trailing,   ///< On those of its first argument that differ from it only in the last dimensions.
    Batched,    ///< On those of its first argument with its own first index.
    Cell,       ///< On those of `input` and `hx` with its own first index.
    Recurrent,
    Product,
    Einsum,
    Attention,
    Embedding,
    Index,
    Range,
  };

  /// ATen's or ours, without the overload, and the same for the in-place form. Empty for other
  /// operators.
  std::string_view name = {};
  Memory memory = Memory::Anywhere;
  Dims dims = Dims::Unknown;
  /// Whether it does nothing but make its results and write to its arguments.
  bool is_known = false;
  /// Whether it is known to draw from a generator.
  bool is_random = false;
  /// Whether its results, or its success, depend on the strides of an argument.
  bool reads_strides = true;
  /// Whether it reads files, prints or communicates.
  bool does_io = false;
};

/// From the table in operators.cpp, and from the operator's schema and tags.
OperatorTraits traits_of(const c10::OperatorHandle& op);
/// The defaults, unless it is an operator.
OperatorTraits traits_of(const Node& node);
/// For an operator that may not be registered, such as "aten::from_file".
bool does_io(std::string_view name);

/// The values that a node may write to in some mode, but for those of the graphs inside it.
std::vector<ValueId> written_by(const Node& node);

/// Whether a node's results depend on its operands alone, and it does nothing but make them.
bool is_pure(const Node& node);

/// Whether `words`, which are separated by spaces, has this one.
bool has_word(std::string_view words, std::string_view word);

/// Defines operators in the namespace torchrig, for good, unless `one_of_them` is there. A process
/// may have two copies of this code: the command's, and that of a library which it loads.
void define_own_operators(const char* one_of_them, void (*define)(torch::Library&));

}  // namespace torchrig::detail
