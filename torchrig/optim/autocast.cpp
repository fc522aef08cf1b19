#include "torchrig/optim/autocast.h"

#include <ATen/DeviceAccelerator.h>
#include <ATen/autocast_mode.h>

#include "torchrig/core/text.h"

namespace torchrig {

Precision parse_precision(std::string_view name) {
  if (name == "fp32") return Precision::Float32;
  if (name == "bf16") return Precision::BFloat16;
  if (name == "fp16") return Precision::Float16;
  detail::fail("The precision ", detail::quote(name), " is unknown. Choose fp32, bf16 or fp16.");
}

Autocast::Autocast(Precision precision)
    : cache_was_enabled_(at::autocast::is_autocast_cache_enabled()) {
  const bool enabled = precision != Precision::Float32;
  for (const auto device : {std::optional(at::kCPU), at::accelerator::getAccelerator()}) {
    if (!device || !at::autocast::is_autocast_available(*device)) continue;
    previous_.push_back({*device, at::autocast::is_autocast_enabled(*device),
                         at::autocast::get_autocast_dtype(*device)});
    at::autocast::set_autocast_enabled(*device, enabled);
    if (enabled)
      at::autocast::set_autocast_dtype(*device,
                                       precision == Precision::Float16 ? at::kHalf : at::kBFloat16);
  }
  at::autocast::set_autocast_cache_enabled(false);
}

Autocast::~Autocast() {
  for (const Setting& setting : previous_) {
    at::autocast::set_autocast_enabled(setting.device, setting.enabled);
    at::autocast::set_autocast_dtype(setting.device, setting.dtype);
  }
  at::autocast::set_autocast_cache_enabled(cache_was_enabled_);
}

}  // namespace torchrig
