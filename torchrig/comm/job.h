#pragma once

#include <chrono>

#include "torchrig/comm/launch_info.h"
#include "torchrig/comm/world.h"
#include "torchrig/cpu/tuning.h"

namespace torchrig::detail {

/// What the launcher and the first World's options settle for this process. All of its teams share
/// it, and it never changes once the world is made, so any thread may read it.
struct Job : Immovable {
  /// Also tunes the CPU.
  Job(LaunchInfo place, const WorldOptions& options);

  /// Settles `local_rank` and `device`, by each rank's host, and makes that the current device.
  void take_place(const std::vector<std::string>& hosts, const WorldOptions& options);

  bool has_fast_kernels() const { return tuning.options().fast_kernels; }

  LaunchInfo launch;
  int local_rank = 0;
  at::Device device = at::kCPU;
  CpuTuning tuning;
  /// These two are read only in a job of several ranks.
  bool shared_memory = false;
  std::chrono::milliseconds timeout{};
};

}  // namespace torchrig::detail
