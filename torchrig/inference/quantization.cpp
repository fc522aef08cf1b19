#include "torchrig/inference/quantization.h"

#include <ranges>

#include <ATen/ATen.h>

#include "torchrig/core/text.h"
#include "torchrig/inference/fused_operators.h"
#include "torchrig/inference/patterns.h"
#include "torchrig/inference/simplification.h"

namespace torchrig::detail {
namespace {

at::Tensor in_blocks(const at::Tensor& tensor) {
  const int64_t missing = padded(tensor.size(-1), kQuantizedBlock) - tensor.size(-1);
  return (missing > 0 ? at::constant_pad_nd(tensor, {0, missing}) : tensor)
      .unflatten(-1, {pieces(tensor.size(-1), kQuantizedBlock), kQuantizedBlock});
}

// Adds nodes before a reader, in its layers.
class NodeAdder {
 public:
  NodeAdder(std::vector<Node>& nodes, Values& values, const Node& reader)
      : nodes_(nodes), values_(values), reader_(reader) {}

  Operand add(Node node, const std::vector<Operand>& operands, ValueInfo result) {
    std::ranges::copy(operands, node.operands.begin());
    node.layers = reader_.layers;
    node.checkpoint = reader_.checkpoint;
    node.results = {{{static_cast<ValueId>(values_.size())}}};
    result.outlives_call = false;
    values_.push_back(std::move(result));
    return Operand::reading(result_of(nodes_.emplace_back(std::move(node))));
  }

  Operand transposed(const Operand& matrix) {
    ValueInfo info = values_[matrix.value];
    std::ranges::reverse(info.sizes);
    std::ranges::reverse(info.strides);
    return add(aten("t"), {matrix}, std::move(info));
  }

  Operand converted(const StoredWeight& stored, at::ScalarType dtype) {
    Operand weight = Operand::reading(stored.weight);
    if (stored.is_transposed) weight = transposed(weight);
    ValueInfo info = values_[weight.value];
    info.dtype = dtype;
    weight =
        stored.dtype == at::kChar
            ? add(fused_node("dequantize_blocks"), {weight, Operand::reading(stored.scales)}, info)
            : add(aten("to", "dtype"), {weight, Operand::of(dtype)}, info);
    return stored.is_transposed ? transposed(weight) : weight;
  }

 private:
  static Node aten(const std::string& name, const char* overload = "") {
    return operator_node(
        c10::Dispatcher::singleton().findSchemaOrThrow(("aten::" + name).c_str(), overload));
  }

  std::vector<Node>& nodes_;
  Values& values_;
  const Node& reader_;
};

}  // namespace

QuantizedBlocks quantize_blocks(const at::Tensor& weight, const std::string& name) {
  const at::Tensor blocks = in_blocks(weight.to(at::kFloat));
  const at::Tensor scales = (blocks.abs().amax(-1) / 127).to(weight.scalar_type()).contiguous();
  if (!scales.isfinite().all().item<bool>())
    fail(quote(name), " has values that are not finite, which int8 cannot hold. Use bfloat16.");
  const at::Tensor values =
      (blocks / scales.unsqueeze(-1)).nan_to_num_(0).round_().clamp_(-127, 127);
  return {values.flatten(-2).narrow(-1, 0, weight.size(-1)).to(at::kChar).contiguous(), scales};
}

at::Tensor dequantize_blocks(const at::Tensor& weight, const at::Tensor& scales) {
  if (weight.scalar_type() != at::kChar) return weight;
  return in_blocks(weight.to(scales.scalar_type()))
      .mul_(scales.unsqueeze(-1))
      .flatten(-2)
      .narrow(-1, 0, weight.size(-1))
      .contiguous();
}

std::optional<LinearOperands> linear_operands(const Node& node) {
  const Operand* operands = node.operands.data();
  const size_t count = node.operands.size();
  if (node.calls("aten::linear") && count == 3)
    return LinearOperands{operands, operands + 1, operands[2].is_none() ? nullptr : operands + 2,
                          false};
  if ((node.calls("aten::mm") || node.calls("aten::matmul")) && count == 2)
    return LinearOperands{operands, operands + 1, nullptr, true};
  if (node.calls("aten::addmm") && count == 5 && constant_number(operands[3]) == 1 &&
      constant_number(operands[4]) == 1)
    return LinearOperands{operands + 1, operands + 2, operands, true};
  return std::nullopt;
}

bool is_transpose(const Node& node) {
  return node.calls("aten::t") || node.calls("aten::numpy_T") ||
         (node.calls("aten::permute") && node.operands[1].constant.isIntList() &&
          node.operands[1].constant.toIntVector() == std::vector<int64_t>{1, 0});
}

std::optional<int64_t> common_dimension(std::optional<int64_t> a, std::optional<int64_t> b) {
  if (b == kAnyDimension) return a;
  return a == kAnyDimension || a == b ? b : std::nullopt;
}

std::vector<std::optional<int64_t>> depth_dimensions(Graph graph, const Values& values) {
  remove_training(graph, values);
  std::vector<std::optional<int64_t>> dimensions(values.size(), kAnyDimension);
  const auto use = [&](ValueId value, std::optional<int64_t> dimension) {
    dimensions[value] = common_dimension(dimensions[value], dimension);
  };
  for (const ValueId value : reads_of(graph.outputs)) use(value, std::nullopt);
  for (const Node& node : std::views::reverse(graph.nodes)) {
    const Operand* weight = nullptr;
    std::optional<int64_t> dimension = 1;
    if (const auto linear = linear_operands(node)) {
      weight = linear->weight;
      dimension = linear->is_transposed ? 0 : 1;
    } else if (node.calls("aten::embedding")) {
      weight = node.operands.data();
    } else if (is_transpose(node) && results_of(node).size() == 1) {
      weight = node.operands.data();
      dimension = dimensions[result_of(node)];
      if (dimension && dimension != kAnyDimension) dimension = 1 - *dimension;
    }
    for (const Operand& operand : node.operands) {
      for (const ValueId value : reads_of(operand))
        use(value, &operand == weight ? dimension : std::nullopt);
    }
  }
  std::vector<std::optional<int64_t>> of_inputs;
  of_inputs.reserve(graph.inputs.size());
  for (const ValueId input : graph.inputs) of_inputs.push_back(dimensions[input]);
  return of_inputs;
}

void add_dequantization(Graph& graph, Values& values, const std::vector<StoredWeight>& stored) {
  std::unordered_map<ValueId, std::pair<StoredWeight, at::ScalarType>> by_value;
  for (const StoredWeight& each : stored)
    by_value[each.weight] = {each, std::exchange(values[each.weight].dtype, each.dtype)};
  if (by_value.empty()) return;
  std::vector<Node> nodes;
  for (Node& node : graph.nodes) {
    for (Operand& operand : node.operands) {
      for_each_read(operand, [&](Operand& read) {
        if (const auto found = by_value.find(read.value); found != by_value.end()) {
          const auto& [weight, dtype] = found->second;
          read.value = NodeAdder(nodes, values, node).converted(weight, dtype).value;
        }
      });
    }
    nodes.push_back(std::move(node));
  }
  graph.nodes = std::move(nodes);
}

void look_up_before_dequantizing(Graph& graph, Values& values) {
  const std::vector<uint32_t> reads = count_reads(graph, values.size());
  const auto converts_table_of = [&](const Node& node, const Node& embedding) {
    return (node.calls("torchrig::dequantize_blocks") ||
            (node.calls("aten::to") && values[node.operands[0].value].outlives_call)) &&
           results_of(node).size() == 1 && reads_result_of(embedding.operands[0], node) &&
           reads[result_of(node)] == 1 && values[node.operands[0].value].dtype != at::kFloat;
  };
  std::vector<Node> nodes;
  for (Node& node : graph.nodes) {
    if (!node.calls("aten::embedding") || nodes.empty() || !converts_table_of(nodes.back(), node)) {
      nodes.push_back(std::move(node));
      continue;
    }
    Node conversion = std::move(nodes.back());
    nodes.pop_back();
    for (size_t i = 0; i < (conversion.calls("aten::to") ? 1 : 2); ++i) {
      Operand& table = conversion.operands[i];
      table =
          NodeAdder(nodes, values, node).add(node, {table}, {.name = "rows", .is_tensor = true});
    }
    conversion.results = node.results;
    nodes.push_back(std::move(conversion));
  }
  graph.nodes = std::move(nodes);
}

}  // namespace torchrig::detail
