#include "torchrig/cpu/direct_gradients.h"

#include <atomic>

#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/generated/Functions.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/library.h>

#include "torchrig/core/gradients.h"
#include "torchrig/core/scope.h"
#include "torchrig/core/tensors.h"
#include "torchrig/cpu/products.h"

// Note [Direct gradients]
// LibTorch records the operator as always. Its node is then wrapped in one of ours, which at
// backward time has it leave out the weight's gradient, and adds that to grad() itself. That is
// done only if nothing could tell the difference: in a plain backward() without a graph of its own,
// and with no hook between the operator and grad(). Otherwise the stock node does all the work.
namespace torchrig::detail {
namespace {

namespace autograd = torch::autograd;
namespace stock_nodes = torch::autograd::generated;
using NodePointer = decltype(autograd::Edge::function);

// Below this a temporary stays in cache, and costs less than the wrapping.
constexpr int64_t kLeastDirectElements = 1 << 18;

std::atomic<bool> direct_gradients_are_on = false;

// The accumulator that an edge leads to, at once or through a transpose.
struct WeightPath {
  explicit WeightPath(const autograd::Edge& edge)
      : transpose(dynamic_cast<stock_nodes::TBackward0*>(edge.function.get())),
        accumulator(dynamic_cast<autograd::AccumulateGrad*>(
            (transpose != nullptr ? transpose->next_edge(0) : edge).function.get())) {}

  autograd::Node* transpose;
  autograd::AccumulateGrad* accumulator;
};

bool has_node_hooks(autograd::Node& node) {
  return !(node.pre_hooks().empty() && node.retains_grad_hooks().empty() &&
           node.post_hooks().empty());
}

bool is_watched(autograd::Node* node) {
  return node != nullptr && (has_node_hooks(*node) || !node->tensor_pre_hooks().empty());
}

bool is_watched(autograd::AccumulateGrad* node) {
  return has_node_hooks(*node) || has_foreign_term_hook(node->variable);
}

bool is_plain_backward() {
  const auto* wanted = autograd::get_current_graph_task_exec_info();
  return wanted != nullptr && wanted->empty() && !at::GradMode::is_enabled() &&
         !autograd::AnomalyMode::is_enabled();
}

bool is_plain_value(const at::Tensor& tensor) {
  return is_plain_float(tensor) && !tensor._fw_grad(0).defined();
}

bool takes_terms(const at::Tensor& leaf) {
  const at::Tensor& total = leaf.grad();
  return leaf.requires_grad() && leaf.is_leaf() && !has_foreign_gradient_hook(leaf) &&
         is_plain_float(leaf) && leaf.is_non_overlapping_and_dense() &&
         leaf.grad_dtype() == at::kFloat &&
         (!total.defined() || (is_plain_value(total) && !total.requires_grad() &&
                               total.sizes() == leaf.sizes() && same_dense_layout(total, leaf)));
}

// The lock under which LibTorch accumulates, for backward passes on several threads.
struct NodeLock : autograd::Node {
  static std::mutex& of(autograd::Node& node) { return node.*&NodeLock::mutex_; }
};

const autograd::SavedVariable& input_of(const stock_nodes::MmBackward0& node) {
  return node.self_;
}

const autograd::SavedVariable& input_of(const stock_nodes::AddmmBackward0& node) {
  return node.mat1_;
}

const autograd::SavedVariable& input_of(const stock_nodes::EmbeddingBackward0& node) {
  return node.indices_;
}

// These add a node's term for its weight to `total`, or with `is_first` set `total` to it.
void add_term(const autograd::Node& /*product*/, const at::Tensor& input,
              const at::Tensor& gradient, const at::Tensor& total, bool is_first) {
  if (total.stride(1) == 1) {
    total.addmm_(input.t(), gradient, is_first ? 0 : 1);
  } else {
    total.t().addmm_(gradient.t(), input, is_first ? 0 : 1);
  }
}

void add_term(const stock_nodes::EmbeddingBackward0& node, const at::Tensor& input,
              const at::Tensor& gradient, const at::Tensor& total, bool is_first) {
  at::Tensor indices = input.flatten();
  at::Tensor rows = gradient.reshape({indices.numel(), total.size(1)});
  if (const int64_t padding = node.padding_idx.expect_int(); padding >= 0) {
    const at::Tensor kept = indices.ne(padding).nonzero().flatten();
    indices = indices.index_select(0, kept);
    rows = rows.index_select(0, kept);
  }
  if (is_first) total.zero_();
  total.index_add_(0, indices, rows);
}

// See Note [Direct gradients].
template <typename Stock>
class DirectGradient : public autograd::Node {
 public:
  // The stock node has edges only while it runs. LibTorch frees a long chain of nodes without
  // recursion, but only along the edges that it sees.
  DirectGradient(NodePointer stock, size_t weight_edge, at::IntArrayRef weight_sizes)
      : Node(stock->sequence_nr(), std::exchange(stock->next_edges(), {})),
        stock_(std::move(stock)),
        weight_edge_(weight_edge),
        weight_sizes_(weight_sizes) {}

  std::string name() const override { return stock_->name(); }
  void release_variables() override { stock_->release_variables(); }

 private:
  autograd::variable_list apply(autograd::variable_list&& gradients) override {
    const std::scoped_lock lock(mutex_);
    const auto& stock = static_cast<const Stock&>(*stock_);
    const WeightPath path(next_edge(weight_edge_));
    std::unique_lock<std::mutex> accumulating;
    at::Tensor input;
    if (is_plain_backward() && post_hooks().empty() && !is_watched(path.transpose) &&
        !is_watched(path.accumulator) && is_plain_value(gradients[0])) {
      accumulating = std::unique_lock(NodeLock::of(*path.accumulator));
      input = input_of(stock).unpack();
    }
    const at::Tensor& leaf = path.accumulator->variable;
    const auto as_used = [&](const at::Tensor& t) { return path.transpose != nullptr ? t.t() : t; };
    const bool is_direct = input.defined() &&
                           (!input.is_floating_point() || is_plain_value(input)) &&
                           takes_terms(leaf) && leaf.dim() == 2 &&
                           as_used(leaf).sizes() == at::IntArrayRef(weight_sizes_);
    const at::Tensor gradient = gradients[0];

    stock_->next_edges() = next_edges();
    const AtExit drop_edges([&] { stock_->next_edges().clear(); });
    if (is_direct) stock_->next_edges()[weight_edge_] = {};
    autograd::variable_list results = (*stock_)(std::move(gradients));
    if (!is_direct) return results;

    call_before_gradient(leaf);
    const bool is_first = !leaf.grad().defined();
    const at::Tensor total = is_first ? at::empty_like(leaf) : leaf.grad();
    add_term(stock, input, gradient, as_used(total), is_first);
    leaf.mutable_grad() = total;
    // The accumulator runs after the weight's last use, and calls our hooks if it gets a term.
    if (path.accumulator->tensor_post_acc_grad_hooks())
      results[weight_edge_] = at::empty(weight_sizes_, total.options().layout(at::kSparse));
    return results;
  }

  NodePointer stock_;
  size_t weight_edge_;
  at::DimVector weight_sizes_;
};

// Nodes are in shared pointers, with a deleter of their own, in older versions of LibTorch.
template <typename Made, typename... Args>
NodePointer make_node(Args&&... args) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Made>) {
    return c10::make_intrusive<Made>(std::forward<Args>(args)...);
  } else {
    return std::shared_ptr<Made>(new Made(std::forward<Args>(args)...),
                                 [](Made* node) { deleteNode(node); });
  }
}

template <typename Stock>
at::Tensor with_direct_gradient(at::Tensor result, size_t weight_edge, const at::Tensor& weight) {
  if (!direct_gradients_are_on.load(std::memory_order_relaxed) || !is_plain_float(weight) ||
      weight.numel() < kLeastDirectElements || autograd::AnomalyMode::is_enabled()) {
    return result;
  }
  const NodePointer stock = result.grad_fn();
  if (dynamic_cast<Stock*>(stock.get()) == nullptr || is_watched(stock.get()) ||
      WeightPath(stock->next_edge(weight_edge)).accumulator == nullptr) {
    return result;
  }
  NodePointer node = make_node<DirectGradient<Stock>>(stock, weight_edge, weight.sizes());
  const uint32_t input = node->add_input_metadata(result);
  autograd::impl::set_gradient_edge(result, {std::move(node), input});
  return result;
}

// LibTorch's kernel serves all autograd keys, so another of them reaches it.
c10::DispatchKeySet to_stock_autograd(c10::DispatchKeySet keys) {
  return (keys & c10::after_autograd_keyset).add(c10::DispatchKey::AutogradOther);
}

at::Tensor record_mm(c10::DispatchKeySet keys, const at::Tensor& input, const at::Tensor& weight) {
  return with_direct_gradient<stock_nodes::MmBackward0>(
      at::_ops::mm::redispatch(to_stock_autograd(keys), input, weight), 1, weight);
}

at::Tensor record_addmm(c10::DispatchKeySet keys, const at::Tensor& bias, const at::Tensor& input,
                        const at::Tensor& weight, const at::Scalar& beta, const at::Scalar& alpha) {
  at::Tensor result =
      at::_ops::addmm::redispatch(to_stock_autograd(keys), bias, input, weight, beta, alpha);
  if (alpha.isSymbolic() || !alpha.equal(1)) return result;
  return with_direct_gradient<stock_nodes::AddmmBackward0>(std::move(result), 2, weight);
}

at::Tensor record_embedding(c10::DispatchKeySet keys, const at::Tensor& weight,
                            const at::Tensor& indices, c10::SymInt padding, bool by_frequency,
                            bool sparse) {
  at::Tensor result = at::_ops::embedding::redispatch(to_stock_autograd(keys), weight, indices,
                                                      std::move(padding), by_frequency, sparse);
  if (by_frequency || sparse) return result;
  return with_direct_gradient<stock_nodes::EmbeddingBackward0>(std::move(result), 0, weight);
}

// The key of one backend comes before the alias that LibTorch registers for, without a warning.
TORCH_LIBRARY_IMPL(aten, AutogradCPU, library) {
  library.impl("mm", TORCH_FN(record_mm));
  library.impl("addmm", TORCH_FN(record_addmm));
  library.impl("embedding", TORCH_FN(record_embedding));
}

}  // namespace

void use_direct_gradients(bool on) {
  direct_gradients_are_on = on;
}

}  // namespace torchrig::detail
