#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "torchrig/core/scope.h"
#include "torchrig/distributed/reduce_op.h"

namespace c10d {
class ProcessGroup;
}

namespace torchrig {

namespace detail {
class Job;
}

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

/// This process's place in the job that `torchrig run`, torchrun, srun or mpirun started. Without
/// a launcher it is a world of one, and the same program runs. While a World exists, any further
/// one joins the same job, and its options are ignored.
///
/// All ranks must call the same collectives in the same order, from one thread at a time. Results
/// are bit-identical on all ranks. If a rank dies, falls behind by the time-out or makes another
/// call, the others throw an Error that says so.
class World : detail::Immovable {
 public:
  [[nodiscard]] explicit World(const WorldOptions& options = {});

  int rank() const;
  int size() const;
  int local_rank() const;
  at::Device device() const;
  /// What carries this device's tensors: "shared memory", "Gloo", "NCCL", both of the first, or
  /// "none".
  std::string transport() const;

  void barrier() const;

  /// In place, outside autograd. Each returns its argument.
  at::Tensor all_reduce(const at::Tensor& tensor, Reduce op = Reduce::Sum) const;
  at::Tensor broadcast(const at::Tensor& tensor, int root = 0) const;

  /// Every rank's tensor, on every rank, outside autograd. Their shapes may differ.
  std::vector<at::Tensor> gather(const at::Tensor& tensor) const;

  /// These return new tensors, and are differentiable: a rank's gradient is that of the sum of all
  /// ranks' losses, so backward is a collective too. In concatenate, lengths along `dim` may
  /// differ.
  at::Tensor sum(const at::Tensor& tensor) const;
  at::Tensor mean(const at::Tensor& tensor) const;
  at::Tensor concatenate(const at::Tensor& tensor, int64_t dim = 0) const;

  /// c10d's own group, with Gloo and NCCL. Include <torch/csrc/distributed/c10d/ProcessGroup.hpp>.
  c10::intrusive_ptr<c10d::ProcessGroup> process_group() const;

 private:
  std::shared_ptr<detail::Job> job_;
};

}  // namespace torchrig
