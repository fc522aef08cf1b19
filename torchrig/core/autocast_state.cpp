#include "torchrig/core/autocast_state.h"

#include <ATen/DeviceAccelerator.h>
#include <ATen/autocast_mode.h>

namespace torchrig::detail {

AutocastState AutocastState::of_this_thread() {
  AutocastState state{{}, at::autocast::is_autocast_cache_enabled()};
  for (const auto device : {std::optional(at::kCPU), at::accelerator::getAccelerator()}) {
    if (!device || !at::autocast::is_autocast_available(*device)) continue;
    state.settings.push_back({*device, at::autocast::is_autocast_enabled(*device),
                              at::autocast::get_autocast_dtype(*device)});
  }
  return state;
}

void AutocastState::apply_to_this_thread() const {
  for (const Setting& setting : settings) {
    at::autocast::set_autocast_enabled(setting.device, setting.enabled);
    at::autocast::set_autocast_dtype(setting.device, setting.dtype);
  }
  at::autocast::set_autocast_cache_enabled(caches_casts);
}

}  // namespace torchrig::detail
