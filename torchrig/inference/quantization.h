#pragma once

#include "torchrig/graph/graph.h"

// Weights that are stored in fewer bits than their program computes with.
namespace torchrig::detail {

struct QuantizedBlocks {
  /// int8, from -127 to 127.
  at::Tensor values;
  /// In the weight's dtype, with one for each kQuantizedBlock of the last dimension, or part of it.
  at::Tensor scales;
};

/// Throws for a matrix with a value that is not finite. `name` is for that.
QuantizedBlocks quantize_blocks(const at::Tensor& weight, const std::string& name);

/// The reverse, for any leading dimensions. A weight that is not int8 is given back as it is: it
/// has come through a parametrization.
at::Tensor dequantize_blocks(const at::Tensor& weight, const at::Tensor& scales);

/// A node's operands, if it is a product of an input with a weight.
struct LinearOperands {
  const Operand* input;
  const Operand* weight;
  /// Null if it has none.
  const Operand* bias;
  /// Whether the weight has a column for each output, and not a row.
  bool is_transposed;
};
std::optional<LinearOperands> linear_operands(const Node& node);
bool is_transpose(const Node& node);

/// Where an input of a graph is nothing but the weight of linear layers and embeddings: its
/// dimension along which their sums and vectors run. An input that nothing reads has kAnyDimension.
constexpr int64_t kAnyDimension = -1;
std::vector<std::optional<int64_t>> depth_dimensions(Graph graph, const Values& values);
/// That of a weight with both these uses.
std::optional<int64_t> common_dimension(std::optional<int64_t> a, std::optional<int64_t> b);

struct StoredWeight {
  ValueId weight;
  at::ScalarType dtype;
  /// For int8.
  ValueId scales = 0;
  bool is_transposed = false;
};

/// Gives these inputs their stored dtypes, and converts each back just before each of its uses.
void add_dequantization(Graph& graph, Values& values, const std::vector<StoredWeight>& stored);

/// Has an embedding convert the rows that it has looked up, and not its whole table.
void look_up_before_dequantizing(Graph& graph, Values& values);

}  // namespace torchrig::detail
