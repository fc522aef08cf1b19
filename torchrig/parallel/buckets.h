#pragma once

#include <vector>

#include "torchrig/comm/transports/transport.h"
#include "torchrig/core/tensors.h"

namespace torchrig::detail {

/// Averages dense gradients over a network while backward is still running. The layout depends
/// only on the parameters, so every sum has the same order in every run, resumed or not.
///
/// Buckets leave in one order on all ranks, as copies, and each once between two calls of finish().
/// Its replica's mutex guards it.
class Buckets {
 public:
  /// `parameters[i]` is undefined for one that takes no part. `channels` serves the CPU, and then
  /// the job's accelerator.
  Buckets(std::vector<at::Tensor> parameters, std::array<Transport*, 2> channels, int ranks,
          size_t bucket_bytes, bool compress);

  /// Notes that a gradient is complete, and sends the buckets that were waiting for it.
  void ready(size_t parameter);

  /// Whether the parameter has a bucket that is still to leave, or that left with what is in grad()
  /// now. A tie, a nested backward pass, or the pass after one that threw may have changed that.
  bool carries_present_gradient(size_t parameter) const;
  bool has_sent_any() const { return sent_ > 0; }

  /// Sends what is left, with `flags`, and waits. Returns the mean gradient of each parameter that
  /// takes part, where a missing one counts as zero. `flags` become their sums.
  std::vector<at::Tensor> finish(const at::Tensor& flags, Waiter& waiter);

  /// Waits for what has left, which must be the same on all ranks, and drops it.
  void abandon(Waiter& waiter);

 private:
  struct Bucket {
    std::vector<size_t> members;
    size_t bytes = 0;
    size_t waiting = 0;
    Transport::Completion completion;
  };

  struct Copy {
    at::Tensor values = {};
    TensorIdentity source = TensorIdentity();
    int64_t source_version = 0;
  };

  void send(Bucket& bucket, const at::Tensor& flags);
  void reset();

  std::vector<at::Tensor> parameters_;
  std::array<Transport*, 2> channels_;
  at::Tensor ranks_;
  bool compress_;
  std::vector<Bucket> buckets_;
  std::vector<size_t> bucket_of_;
  std::vector<bool> is_ready_;
  std::vector<Copy> copies_;
  size_t sent_ = 0;
};

}  // namespace torchrig::detail
