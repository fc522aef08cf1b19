#pragma once

#include <vector>

#include "torchrig/distributed/job.h"

namespace torchrig::detail {

/// Averages dense gradients over a network while backward is still running. The layout depends
/// only on the parameters, so every sum has the same order in every run, resumed or not.
class Buckets {
 public:
  /// `parameters[i]` is undefined for one that takes no part. `channels` serves the CPU, and then
  /// the job's accelerator.
  Buckets(std::vector<at::Tensor> parameters, std::array<Transport*, 2> channels, int ranks,
          size_t bucket_bytes, bool compress);

  /// Notes that a gradient is complete, and sends the buckets that were waiting for it.
  void ready(size_t parameter);

  /// Whether the parameter's bucket has been sent, and whether this rank had a dense gradient for
  /// it, which is then no longer in the parameter.
  bool was_sent(size_t parameter) const { return taken_[parameter].defined(); }
  bool had_gradient(size_t parameter) const { return had_gradient_[parameter]; }

  /// Sends what is left, with `flags`, and waits. Returns the mean gradient of each parameter that
  /// takes part, where a missing one counts as zero. `flags` become their sums.
  std::vector<at::Tensor> finish(const at::Tensor& flags, Waiter& waiter);

  /// Ends a pass that an exception cut short.
  void abandon(Waiter& waiter);

 private:
  struct Bucket {
    std::vector<size_t> members;
    size_t bytes = 0;
    size_t waiting = 0;
    Transport::Completion completion;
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
  std::vector<bool> had_gradient_;
  std::vector<at::Tensor> taken_;
  size_t sent_ = 0;
};

/// The parameter's dense gradient, in the parameter's own layout, or zeros in that layout.
at::Tensor dense_gradient(const at::Tensor& parameter);

/// The same, in memory that nothing else shares. Autograd can give two parameters one gradient.
at::Tensor writable_gradient(const at::Tensor& parameter);

}  // namespace torchrig::detail
