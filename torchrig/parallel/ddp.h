#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include "torchrig/comm/communicator.h"
#include "torchrig/core/scope.h"
#include "torchrig/parallel/wrapper.h"

namespace torchrig::detail {
class BatchNormScope;
class Replica;
}  // namespace torchrig::detail

#pragma GCC visibility push(default)
namespace torchrig {

struct DdpOptions {
  /// Whether BatchNorm in training mode uses the batches of all ranks as one.
  bool sync_batch_norm = true;
  /// Whether rank 0's buffers go to all ranks after each reduction. Synchronised BatchNorm's are
  /// equal anyway, and are not sent.
  bool broadcast_buffers = true;
  /// Whether float32 gradients cross the network as bfloat16. Shared memory is always exact.
  bool compress_gradients = false;
  /// How many bytes of small gradients travel together over a network.
  size_t bucket_bytes = 25 << 20;
  /// Whether to keep the ranks from drifting apart: the model's rig::Optimizer keeps its other
  /// tensors equal too, and any other drift is an error.
  bool warn_of_drift = true;
};

namespace detail {

/// Null in a job of one. Collective.
std::shared_ptr<Replica> make_replica(const ModuleView& module, const DdpOptions& options,
                                      const std::optional<Communicator>& ranks);

/// What holds on a thread during a call through the wrapper.
class ReplicaScope : Immovable {
 public:
  using State = Replica;

  explicit ReplicaScope(Replica* replica);
  ~ReplicaScope();

 private:
  std::unique_ptr<BatchNormScope> batch_norm_;
};

}  // namespace detail

/// While it lives, backward() only adds to this rank's own gradients. The first backward() after
/// it averages all that has built up.
class NoSync : detail::Immovable {
 public:
  [[nodiscard]] explicit NoSync(std::shared_ptr<detail::Replica> replica);
  ~NoSync();

 private:
  std::shared_ptr<detail::Replica> replica_;
};

/// A module that trains on several ranks. While a copy of this wrapper lives, each backward() that
/// reaches the module ends with every p.grad() as the mean over the ranks, bit-identical on all.
/// A parameter that a rank did not use counts as zero there; one that none used keeps no gradient.
/// BatchNorm is synchronised in calls that go through the wrapper.
template <typename Impl>
class Ddp : public detail::Wrapper<Impl, detail::ReplicaScope> {
 public:
  Ddp(const std::shared_ptr<Impl>& module, const DdpOptions& options,
      const std::optional<Communicator>& ranks = {})
      : detail::Wrapper<Impl, detail::ReplicaScope>(
            module, detail::make_replica(*module, options, ranks)) {}

  /// With `enabled` false the scope does nothing, which suits the last pass of an accumulation.
  [[nodiscard]] NoSync no_sync(bool enabled = true) const {
    return NoSync(enabled ? this->state_ : nullptr);
  }
};

/// Wraps a module for data-parallel training, and gives it rank 0's parameters and buffers. All
/// ranks call this, after move_to(). In a world of one the wrapper only forwards.
template <typename Module>
[[nodiscard]] auto make_ddp(Module&& module, const DdpOptions& options = {}) {
  return Ddp(detail::hold_module(std::forward<Module>(module)), options);
}

/// The same among the ranks of a communicator. The model's optimizer and join() follow it.
template <typename Module>
[[nodiscard]] auto make_ddp(Module&& module, const Communicator& ranks,
                            const DdpOptions& options = {}) {
  return Ddp(detail::hold_module(std::forward<Module>(module)), options, ranks);
}

/// Declares that each rank trains its own values of a tensor, or of a module's parameters, beside a
/// model from make_ddp(). Call it before making their optimizer.
void mark_rank_local(const at::Tensor& tensor);
void mark_rank_local(const ModuleView& module);

/// Runs `loop` on ranks that have unequal numbers of batches. A rank that has finished adds zero
/// gradients and empty batches to the others' steps. At the end, all wrapped models take the
/// values of a rank that finished last.
///
/// A finished rank calls `step` after each backward() of the others that is outside no_sync(), so
/// accumulate under that, or use the join() that takes an Optimizer. Make `step` do what the loop
/// does after backward(), collectives included, and the optimizer's state stays equal on all ranks
/// too. The loop may call no other collective.
void join(const std::function<void()>& loop, const std::function<void()>& step = {});

/// The same, for a rank whose models are on several communicators, for those on this one.
void join(const Communicator& ranks, const std::function<void()>& loop,
          const std::function<void()>& step = {});

}  // namespace torchrig
#pragma GCC visibility pop
