#include "torchrig/exported/folded_constants.h"

#include <ATen/autocast_mode.h>

#include "torchrig/core/intercept.h"
#include "torchrig/core/streams.h"

namespace torchrig::detail {

FoldedConstants::FoldedConstants(Graph graph, std::vector<at::Tensor> constants, size_t value_count,
                                 std::shared_ptr<const Layers> layers)
    : graph_(std::make_shared<Graph>(std::move(graph))),
      constants_(std::move(constants)),
      value_count_(value_count),
      layers_(std::move(layers)) {}

const std::vector<c10::IValue>& FoldedConstants::on(c10::Device device) const {
  const bool casts = at::autocast::is_autocast_available(device.type()) &&
                     at::autocast::is_autocast_enabled(device.type());
  const Key key{
      device.type(), device.index(),
      casts ? at::autocast::get_autocast_dtype(device.type()) : at::ScalarType::Undefined};
  const std::scoped_lock lock(mutex_);
  if (const auto found = placed_.find(key); found != placed_.end()) return found->second;
  const NoInterception hidden;
  const c10::InferenceMode for_training_too(false);
  std::vector<c10::IValue> inputs;
  inputs.reserve(constants_.size());
  for (const at::Tensor& constant : constants_) inputs.emplace_back(constant.to(device));
  const auto setting = std::make_shared<CallSetting>(
      CallSetting{graph_, layers_, value_count_, device, std::vector<bool>(layers_->size())});
  std::vector<c10::IValue> outputs = interpret(setting, std::move(inputs));
  // Later calls may be on other streams.
  if (has_streams(device) && !outputs.empty()) wait_on_host(record_event(current_stream(device)));
  return placed_[key] = std::move(outputs);
}

}  // namespace torchrig::detail
