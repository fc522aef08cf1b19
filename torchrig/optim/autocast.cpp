#include "torchrig/optim/autocast.h"

#include "torchrig/comm/current.h"
#include "torchrig/core/text.h"
#include "torchrig/core/warnings.h"
#include "torchrig/cpu/processor.h"

namespace torchrig {
namespace {

void warn_if_emulated(Precision precision, at::ScalarType dtype) {
  if (detail::has_instructions_for(dtype) || !detail::works_on_cpu()) return;
  detail::rank_zero_warn_once(detail::concat(
      "This processor has no ", precision == Precision::Float16 ? "fp16" : "bf16",
      " instructions, so that precision is several times slower than fp32. Use Precision::Float32, "
      "or fastest_precision()."));
}

}  // namespace

Precision fastest_precision(c10::Device device) {
  return device.is_cpu() && !detail::has_instructions_for(at::kBFloat16) ? Precision::Float32
                                                                         : Precision::BFloat16;
}

Precision parse_precision(std::string_view name) {
  if (name == "fp32") return Precision::Float32;
  if (name == "bf16") return Precision::BFloat16;
  if (name == "fp16") return Precision::Float16;
  detail::fail("The precision ", detail::quote(name), " is unknown. Choose fp32, bf16 or fp16.");
}

Autocast::Autocast(Precision precision) {
  const bool enabled = precision != Precision::Float32;
  const at::ScalarType dtype = precision == Precision::Float16 ? at::kHalf : at::kBFloat16;
  if (enabled) warn_if_emulated(precision, dtype);
  detail::AutocastState state{previous_.settings, /*caches_casts=*/false};
  for (auto& setting : state.settings) {
    setting.enabled = enabled;
    if (enabled) setting.dtype = dtype;
  }
  state.apply_to_this_thread();
}

Autocast::~Autocast() {
  previous_.apply_to_this_thread();
}

}  // namespace torchrig
