#pragma once

#include <chrono>

#include "torchrig/comm/launch_info.h"
#include "torchrig/comm/world.h"
#include "torchrig/cpu/tuning.h"

namespace torchrig::detail {

/// What the launcher and the first World's options settle for this process. All of its teams share
/// it, and it never changes, so any thread may read it.
struct Job : Immovable {
  /// Also makes `device` the current one, and tunes the CPU.
  explicit Job(const WorldOptions& options);

  bool has_fast_kernels() const { return tuning.options().fast_kernels; }

  LaunchInfo launch;
  at::Device device;
  CpuTuning tuning;
  /// These two are read only in a job of several ranks.
  bool shared_memory = false;
  std::chrono::milliseconds timeout{};
};

}  // namespace torchrig::detail
