#include "torchrig/parallel/batch_norm_interceptor.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include "torchrig/core/node_scopes.h"
#include "torchrig/core/text.h"
#include "torchrig/module/stock_layers.h"
#include "torchrig/parallel/registry.h"
#include "torchrig/parallel/replica.h"
#include "torchrig/parallel/sync_batch_norm.h"

namespace torchrig::detail {
namespace {

// The number of the first node in this thread's innermost BatchNormScope that may record.
thread_local std::optional<uint64_t> first_node_in_scope;

// Wrappers can nest, and the outer one's interceptor sees a call first.
bool is_on_another_team(const at::Tensor& weight, const Team& team) {
  return std::ranges::any_of(live_replicas(), [&](const auto& replica) {
    return replica->team().get() != &team && replica->has_any(weight);
  });
}

at::Tensor tensor_or_undefined(const c10::IValue& value) {
  return value.isTensor() ? value.toTensor() : at::Tensor();
}

}  // namespace

BatchNormScope::BatchNormScope(BatchNormInterceptor& interceptor, bool may_record)
    : outer_first_node_(first_node_in_scope), scope_(interceptor) {
  if (may_record) first_node_in_scope = next_node_number();
}

BatchNormScope::~BatchNormScope() {
  first_node_in_scope = outer_first_node_;
}

BatchNormInterceptor::BatchNormInterceptor(std::shared_ptr<Team> team, const ModuleTree& tree)
    : team_(std::move(team)), root_(tree.nodes[0].module) {
  for (const auto& slot : tree.slots) {
    const ModuleView& layer = tree.nodes[slot.node].module;
    if (is_batch_norm(layer)) layers_.emplace(slot.tensor.unsafeGetTensorImpl(), layer);
  }
}

void BatchNormInterceptor::intercept(OperatorCall& call) {
  auto& dispatcher = c10::Dispatcher::singleton();
  static const auto batch_norm = dispatcher.findSchemaOrThrow("aten::batch_norm", "");
  static const auto increment = dispatcher.findSchemaOrThrow("aten::add_", "Scalar");
  static const auto item = dispatcher.findSchemaOrThrow("aten::item", "");
  static const auto optimised = dispatcher.findSchemaOrThrow("aten::_batch_norm_impl_index", "");
  if (call.op() == optimised && call.arguments()[5].toBool() && root_.is_training()) {
    fail(
        "TorchScript optimised this module's BatchNorm in calls outside the wrapper, so it cannot "
        "be synchronised. Call the module only through the wrapper, or load it again.");
  }
  if (call.op() == batch_norm && take_over(call)) return;
  // A layer without a momentum reads its count.
  if (call.op() != item) bypass_.end();
  const at::Tensor counter = call.op() == increment ? call.arguments()[0].toTensor() : at::Tensor();
  call.proceed();
  if (!counter.defined() || c10::InferenceMode::is_enabled()) return;
  const auto layer = layers_.find(counter.unsafeGetTensorImpl());
  if (layer != layers_.end() && team_->serves(counter.device()))
    bypass_.begin(layer->second.native(), counter);
}

// BatchNorm without a graph, in a scope that began with one, may be in the forward function of a
// node that will run it again. That node is one of those that the scope has made so far.
void BatchNormInterceptor::follow_into_backward() {
  if (at::GradMode::is_enabled() || !first_node_in_scope) return;
  scope_nodes_since(*first_node_in_scope, shared_from_this(),
                    [this] { return std::make_shared<BatchNormScope>(*this, true); });
}

bool BatchNormInterceptor::take_over(OperatorCall& call) {
  // (input, weight, bias, running_mean, running_var, training, momentum, eps, cudnn_enabled)
  const auto values = call.arguments();
  if (bypass_.end()) values[5] = true;
  if (!values[5].toBool() || c10::InferenceMode::is_enabled()) return false;
  const BatchNormArguments arguments{values[0].toTensor(),
                                     tensor_or_undefined(values[1]),
                                     tensor_or_undefined(values[2]),
                                     tensor_or_undefined(values[3]),
                                     tensor_or_undefined(values[4]),
                                     values[6].toDouble(),
                                     values[7].toDouble()};
  const auto layer = layers_.find(arguments.weight.unsafeGetTensorImpl());
  if (layer == layers_.end() && is_on_another_team(arguments.weight, *team_)) return false;
  // Without running statistics a layer asks for training mode in eval mode too.
  if (!arguments.running_mean.defined() &&
      !(layer != layers_.end() ? layer->second : root_).is_training()) {
    return false;
  }
  const at::Tensor& input = arguments.input;
  if (input.dim() < 2 || input.size(1) == 0 || !input.is_floating_point()) return false;
  if (!team_->serves(input.device())) {
    fail("BatchNorm cannot be synchronised on ", input.device(),
         ". Move the model to world.device(), or turn sync_batch_norm off.");
  }
  follow_into_backward();
  call.finish(sync_batch_norm(*team_, arguments));
  return true;
}

}  // namespace torchrig::detail
