#include "torchrig/distributed/batch_norm_interceptor.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/nn/modules/batchnorm.h>

#include "torchrig/core/text.h"
#include "torchrig/core/warnings.h"
#include "torchrig/distributed/sync_batch_norm.h"
#include "torchrig/module/stock_layers.h"

namespace torchrig::detail {
namespace {

at::Tensor tensor_or_undefined(const c10::IValue& value) {
  return value.isTensor() ? value.toTensor() : at::Tensor();
}

}  // namespace

BatchNormInterceptor::BatchNormInterceptor(Job& job, const ModuleTree& tree)
    : job_(job), root_(tree.nodes[0].module) {
  for (const auto& slot : tree.slots) {
    const ModuleView& layer = tree.nodes[slot.node].module;
    if (is_batch_norm(layer)) layers_.emplace(slot.tensor.unsafeGetTensorImpl(), layer);
  }
}

void BatchNormInterceptor::intercept(OperatorCall& call) {
  auto& dispatcher = c10::Dispatcher::singleton();
  static const auto batch_norm = dispatcher.findSchemaOrThrow("aten::batch_norm", "");
  static const auto increment = dispatcher.findSchemaOrThrow("aten::add_", "Scalar");
  static const auto optimised = dispatcher.findSchemaOrThrow("aten::_batch_norm_impl_index", "");
  if (call.op() == optimised && call.arguments()[5].toBool() && root_.is_training()) {
    fail(
        "TorchScript optimised this module's BatchNorm in calls outside the wrapper, so it cannot "
        "be "
        "synchronised. Call the module only through the wrapper, or load it again.");
  }
  if (call.op() == batch_norm && take_over(call)) return;
  const at::Tensor counter = call.op() == increment ? call.arguments()[0].toTensor() : at::Tensor();
  call.proceed();
  if (counter.defined()) note_counted_batch(counter);
}

// A stock layer refuses a batch of one value a channel before it calls any operator, though the
// joined batch is larger. It checks only in training mode, and reads that flag once more after it
// has counted the batch. So from the count to the operator, the layer is put in eval mode.
void BatchNormInterceptor::note_counted_batch(const at::Tensor& counter) {
  const auto found = layers_.find(counter.unsafeGetTensorImpl());
  if (found == layers_.end() || !job_.serves(counter.device()) || c10::InferenceMode::is_enabled())
    return;
  const auto disguise = [&]<typename Layer>(Layer* layer) {
    if (layer == nullptr || typeid(*layer) != typeid(Layer) || !layer->is_training() ||
        !layer->num_batches_tracked.is_same(counter)) {
      return;
    }
    restore_flag();
    layer->train(false);
    disguised_ = layer;
  };
  disguise(dynamic_cast<torch::nn::BatchNorm1dImpl*>(found->second.native()));
  disguise(dynamic_cast<torch::nn::BatchNorm2dImpl*>(found->second.native()));
  disguise(dynamic_cast<torch::nn::BatchNorm3dImpl*>(found->second.native()));
}

void BatchNormInterceptor::restore_flag() {
  if (disguised_ != nullptr) std::exchange(disguised_, nullptr)->train(true);
}

bool BatchNormInterceptor::take_over(OperatorCall& call) {
  // (input, weight, bias, running_mean, running_var, training, momentum, eps, cudnn_enabled)
  const auto values = call.arguments();
  if (disguised_ != nullptr) values[5] = true;
  restore_flag();
  if (!values[5].toBool() || c10::InferenceMode::is_enabled()) return false;
  const BatchNormArguments arguments{values[0].toTensor(),
                                     tensor_or_undefined(values[1]),
                                     tensor_or_undefined(values[2]),
                                     tensor_or_undefined(values[3]),
                                     tensor_or_undefined(values[4]),
                                     values[6].toDouble(),
                                     values[7].toDouble()};
  // Without running statistics a layer asks for training mode in eval mode too.
  if (!arguments.running_mean.defined()) {
    const auto layer = layers_.find(arguments.weight.unsafeGetTensorImpl());
    if (!(layer != layers_.end() ? layer->second : root_).is_training()) return false;
  }
  const at::Tensor& input = arguments.input;
  if (input.dim() < 2 || input.size(1) == 0 || !input.is_floating_point()) return false;
  if (!job_.serves(input.device())) {
    rank_zero_warn_once(
        concat("BatchNorm cannot be synchronised on ", input.device().type(),
               ", so each rank uses its own batch. Move the model to world.device(), or "
               "turn DdpOptions::sync_batch_norm off."));
    return false;
  }
  call.finish(sync_batch_norm(job_, arguments));
  return true;
}

}  // namespace torchrig::detail
