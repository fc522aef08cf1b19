#pragma once

#include <cstdint>
#include <string_view>

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include "torchrig/core/autocast_state.h"
#include "torchrig/core/scope.h"

#pragma GCC visibility push(default)
namespace torchrig {

enum class Precision : uint8_t { Float32, BFloat16, Float16 };

/// Reads "fp32", "bf16" or "fp16".
Precision parse_precision(std::string_view name);

/// BFloat16, except on a processor without instructions for it, where Float32 is much faster.
Precision fastest_precision(c10::Device device);

/// Python's torch.autocast, for the CPU and the accelerator at once, on this thread. Scopes nest,
/// and Float32 turns it off. Casts of weights are not cached, so none can go stale. It warns once
/// if the work is on a processor without instructions for the precision.
class Autocast : detail::Immovable {
 public:
  [[nodiscard]] explicit Autocast(Precision precision);
  ~Autocast();

 private:
  detail::AutocastState previous_ = detail::AutocastState::of_this_thread();
};

}  // namespace torchrig
#pragma GCC visibility pop
