#pragma once

#include "torchrig/graph/operators.h"

// Where each kind of operator leaves the rows of a batch. See Note [Rows].
namespace torchrig::detail {

/// One tensor among a node's arguments, which has the rows along `dim`.
struct RowOperand {
  std::string_view argument;
  /// Its place, if the argument is a list.
  size_t item;
  int64_t dim;
  int64_t rank;
};

/// The dimensions that an argument names, from 0 on. Empty if it names all, or they are not known.
std::vector<int64_t> dimensions_in(const Node& node, std::string_view argument, int64_t rank);

/// The dimension of a result at which each element depends only on the operand's elements at the
/// same index of `dim`, and in the same way for each index. Empty if there may be none. The caller
/// checks that both dimensions have one size. Reshapes and `index` are not known here.
std::optional<int64_t> row_dim_of_result(const Node& node, const RowOperand& operand, size_t result,
                                         int64_t result_rank);

}  // namespace torchrig::detail
