#include <map>

#include "torchrig/inference/fused_operators.h"
#include "torchrig/inference/fusion.h"
#include "torchrig/inference/patterns.h"
#include "torchrig/inference/quantization.h"

namespace torchrig::detail {
namespace {

// One layer, as it takes in the nodes after it.
class LayerFusion {
 public:
  LayerFusion(Rewriter& graph, const Node& first) : graph_(graph), group_{&first}, last_(&first) {}

  void fuse(bool keeps_strides) {
    if (!start_linear() && (keeps_strides || !(start_convolution() || start_batch_norm()))) return;
    take_if(&LayerFusion::is_bias);
    take_if(&LayerFusion::is_batch_norm);
    const bool has_residual = !keeps_strides && take_if(&LayerFusion::is_residual);
    if (take_if(&LayerFusion::is_activation) && !has_residual && !keeps_strides &&
        take_if(&LayerFusion::is_residual))
      set("adds_residual_last", true);
    graph_.replace(std::move(fused_), group_);
  }

 private:
  void set(std::string_view name, Operand operand) { *fused_.argument(name) = std::move(operand); }
  void set(std::string_view name, c10::IValue value) { set(name, Operand::of(std::move(value))); }
  const Shape& sizes() const { return graph_.info(result_of(*last_)).sizes; }

  bool start_linear() {
    const Node& node = *last_;
    const std::optional<LinearOperands> linear = linear_operands(node);
    if (!linear || !graph_.is_float(*linear->input) || !graph_.is_float(*linear->weight, 2) ||
        (linear->bias != nullptr && !graph_.is_float(*linear->bias, 1)))
      return false;
    fused_ = fused_node("fused_linear");
    set("input", *linear->input);
    if (linear->bias != nullptr) set("bias", *linear->bias);
    // The transposes and the dequantization before it are left to the kernel.
    bool is_transposed = linear->is_transposed;
    const Operand* weight = linear->weight;
    const Node* reader = &node;
    while (const Node* source = graph_.private_producer(*weight, *reader)) {
      if (is_transpose(*source)) {
        is_transposed = !is_transposed;
      } else if (source->calls("torchrig::dequantize_blocks") && !is_transposed) {
        set("scales", source->operands[1]);
      } else if (!is_widening(*source)) {
        break;
      }
      group_.push_back(source);
      weight = source->operands.data();
      reader = source;
    }
    set("weight", *weight);
    set("is_transposed", is_transposed);
    return true;
  }

  bool is_widening(const Node& node) const {
    return node.calls("aten::to") && node.operands[0].kind == Operand::Kind::Value &&
           reads_of(node).size() == 1 && graph_.info(node.operands[0].value).dtype == at::kBFloat16;
  }

  bool start_convolution() {
    const Node& node = *last_;
    if (!node.calls("aten::conv1d") && !node.calls("aten::conv2d") &&
        !(node.calls("aten::convolution") && node.argument("transposed")->is_zero()))
      return false;
    if (!graph_.is_float(node.operands[0]) || !graph_.is_float(node.operands[1])) return false;
    const Shape& weight = graph_.info(node.operands[1].value).sizes;
    const c10::IValue& groups = node.argument("groups")->constant;
    if ((weight.size() != 3 && weight.size() != 4) || !groups.isInt() ||
        (groups.toInt() != 1 && !(weight[0] == groups.toInt() && weight[1] == 1)))
      return false;
    const size_t dims = weight.size() - 2;
    const auto stride = for_each_dimension(*node.argument("stride"), dims);
    const auto dilation = for_each_dimension(*node.argument("dilation"), dims);
    if (!stride || !dilation) return false;
    const auto padding =
        padding_of(*node.argument("padding"), weight, dilation->constant.toIntVector());
    if (!padding) return false;
    fused_ = fused_node("fused_convolution");
    copy_arguments(fused_, node, {"input", "weight", "bias", "groups"});
    set("stride", *stride);
    set("dilation", *dilation);
    set("padding", *padding);
    return true;
  }

  static std::optional<Operand> padding_of(const Operand& given, const Shape& weight,
                                           std::vector<int64_t> dilation) {
    if (!given.constant.isString()) return for_each_dimension(given, dilation.size());
    for (size_t i = 0; i < dilation.size(); ++i) {
      const int64_t taps = weight[2 + i].number().value_or(0);
      if (taps % 2 == 0 || taps > kMostWindowTaps || dilation[i] > INT32_MAX) return std::nullopt;
      dilation[i] *= given.constant == "same" ? taps / 2 : 0;
    }
    return Operand::of(dilation);
  }

  bool start_batch_norm() {
    if (!uses_running_statistics(*last_)) return false;
    fused_ = fused_node("fused_batch_norm");
    set("input", last_->operands[0]);
    set_batch_norm(*last_);
    return true;
  }

  bool uses_running_statistics(const Node& node) const {
    return node.calls("aten::batch_norm") && node.argument("training")->is_zero() &&
           graph_.is_float(node.operands[0]) && graph_.is_float(*node.argument("running_mean")) &&
           graph_.is_float(*node.argument("running_var"));
  }

  void set_batch_norm(const Node& node) {
    set("norm_weight", *node.argument("weight"));
    set("norm_bias", *node.argument("bias"));
    set("mean", *node.argument("running_mean"));
    set("variance", *node.argument("running_var"));
    set("eps", *node.argument("eps"));
  }

  // Each of the next four sets the arguments for `node`, if that is what it is.
  bool is_bias(const Node& node) {
    if (!fused_.calls("torchrig::fused_linear") || !fused_.argument("bias")->is_none() ||
        arithmetic_of(node, graph_) != ElementFunction::kAdd || sizes().empty() ||
        graph_.info(other_operand(node, *last_).value).sizes != Shape{sizes().back()})
      return false;
    set("bias", other_operand(node, *last_));
    return true;
  }

  bool is_batch_norm(const Node& node) {
    if (!uses_running_statistics(node) || !reads_result_of(node.operands[0], *last_) ||
        !fused_.argument("mean")->is_none() ||
        (fused_.calls("torchrig::fused_linear") && sizes().size() != 2))
      return false;
    set_batch_norm(node);
    return true;
  }

  // Free sizes that are spelt differently are still equal, or the operator declines.
  bool is_residual(const Node& node) {
    if (arithmetic_of(node, graph_) != ElementFunction::kAdd) return false;
    const Operand& other = other_operand(node, *last_);
    if (!std::ranges::equal(graph_.info(other.value).sizes, sizes(), {}, &Size::number,
                            &Size::number))
      return false;
    set("residual", other);
    return true;
  }

  bool is_activation(const Node& node) {
    const std::optional<Activation> activation = activation_of(node, graph_);
    if (!activation) return false;
    set("activation", std::string(kActivationNames[static_cast<size_t>(activation->function)]));
    set("a", double{activation->a});
    set("b", double{activation->b});
    return true;
  }

  bool take_if(bool (LayerFusion::*fits)(const Node&)) {
    const Node* next = graph_.sole_reader(*last_);
    if (next == nullptr || !(this->*fits)(*next)) return false;
    group_.push_back(last_ = next);
    return true;
  }

  Rewriter& graph_;
  Rewriter::Group group_;
  const Node* last_;
  Node fused_;
};

bool has_only_bias(const Node& node) {
  return node.calls("torchrig::fused_linear") && node.argument("is_transposed")->is_zero() &&
         node.argument("residual")->is_none() && node.argument("mean")->is_none() &&
         node.argument("activation")->constant == "identity";
}

Node joined_node(const Rewriter::Group& group) {
  const auto all = [&](std::string_view name, const c10::TypePtr& type) {
    std::vector<Operand> items;
    for (const Node* node : group) items.push_back(*node->argument(name));
    return list_operand(std::move(items), type);
  };
  Node joined = fused_node("joined_linear");
  joined.operands = {group[0]->operands[0], all("weight", c10::TensorType::get()),
                     all("scales", c10::OptionalType::ofTensor()),
                     all("bias", c10::OptionalType::ofTensor())};
  return joined;
}

}  // namespace

void fuse_layers(Graph& graph, const Values& values, bool keeps_strides) {
  Rewriter rewriter(graph, values);
  for (const Node& node : rewriter.nodes()) {
    if (rewriter.is_free(node)) LayerFusion(rewriter, node).fuse(keeps_strides);
  }
  rewriter.finish();
}

void join_linear_layers(Graph& graph, const Values& values) {
  // More would keep too many results alive at once.
  constexpr size_t kMostJoined = 3;
  Rewriter rewriter(graph, values);
  std::map<ValueId, std::vector<Rewriter::Group>> by_input;
  for (const Node& node : rewriter.nodes()) {
    if (!has_only_bias(node)) continue;
    auto& groups = by_input[node.operands[0].value];
    const Node* first = groups.empty() ? nullptr : groups.back()[0];
    if (first == nullptr || groups.back().size() == kMostJoined ||
        !rewriter.nothing_writes_between(*first, node) ||
        !std::ranges::all_of(node.operands, [&](const Operand& operand) {
          return rewriter.is_made_before(operand, *first);
        }))
      groups.emplace_back();
    groups.back().push_back(&node);
  }
  for (const auto& entry : by_input) {
    for (const Rewriter::Group& group : entry.second) {
      if (group.size() > 1) rewriter.join(joined_node(group), group);
    }
  }
  rewriter.finish();
}

}  // namespace torchrig::detail
