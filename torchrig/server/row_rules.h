#pragma once

#include <optional>

#include "torchrig/io/json.h"

// What each operator that we know does with the rows of a batch. Any other may mix them.
namespace torchrig::detail {

/// A node of an exported graph, as the archive has it.
class GraphNode {
 public:
  explicit GraphNode(const Json& node);

  /// ATen's name, with no overload, and the same for the in-place form. Empty for other operators.
  const std::string& name() const { return name_; }
  bool writes() const { return is_in_place_ || !argument("out").empty(); }
  /// `names` are separated by spaces.
  bool is_among(std::string_view names) const;
  /// An empty object if it has none of that name.
  Json argument(std::string_view name) const;
  /// The items of an argument that is a list.
  std::vector<Json> items(std::string_view name) const;
  /// The dimensions that an argument or its default names, from 0 on. Empty if it names all, or
  /// they are not known.
  std::vector<int64_t> dimensions(const char* name, int64_t rank) const;

 private:
  const Json& node_;
  std::string name_;
  std::string overload_;
  bool is_in_place_ = false;
};

/// One tensor among a node's arguments, which has the rows along `dim`.
struct RowOperand {
  std::string argument;
  /// Its place, if the argument is a list.
  size_t item;
  int64_t dim;
  int64_t rank;
};

/// The dimension of a result at which each element depends only on the operand's elements at the
/// same index of `dim`, and in the same way for each index. Empty if there may be none. The caller
/// checks that both dimensions have one size. Reshapes and `index` are not known here.
std::optional<int64_t> row_dim_of_result(const GraphNode& node, const RowOperand& operand,
                                         size_t result, int64_t result_rank);

/// Whether `names`, which are separated by spaces, has this one.
bool has_word(std::string_view names, std::string_view name);

}  // namespace torchrig::detail
