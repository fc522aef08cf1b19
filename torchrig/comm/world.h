#pragma once

#include <chrono>
#include <optional>

#include "torchrig/comm/communicator.h"
#include "torchrig/core/scope.h"

#pragma GCC visibility push(default)
namespace torchrig {

struct WorldOptions {
  /// How long a rank waits for the others. By default TORCHRIG_TIMEOUT seconds, or ten minutes.
  std::optional<std::chrono::milliseconds> timeout = {};
  /// By default the GPU if there is one, and otherwise the CPU.
  std::optional<at::DeviceType> device_type = {};
  /// Whether ranks on one host use shared memory. TORCHRIG_TRANSPORT=gloo also turns it off.
  bool shared_memory = true;
  /// As in CpuOptions: a World holds a CpuTuning.
  bool keep_freed_memory = true;
  bool fast_kernels = true;
};

/// The communicator of all ranks in the job that `torchrig run`, torchrun, srun or mpirun started.
/// Without a launcher it is a world of one, and the same program runs. While a World exists, any
/// further one is the same, and its options are ignored.
class World : public Communicator, detail::Immovable {
 public:
  [[nodiscard]] explicit World(const WorldOptions& options = {});
};

}  // namespace torchrig
#pragma GCC visibility pop
