#pragma once

#include <mutex>
#include <unordered_set>

#include "torchrig/distributed/batch_norm_interceptor.h"
#include "torchrig/distributed/buckets.h"
#include "torchrig/distributed/ddp.h"
#include "torchrig/distributed/square_sum.h"

namespace torchrig::detail {

/// One rank's copy of a wrapped module. Hooks on its parameters start a pass when backward first
/// reaches one, and the pass ends with backward, so no forward call needs to be tracked.
class Replica : public std::enable_shared_from_this<Replica>, Immovable {
 public:
  Replica(std::shared_ptr<Job> job, const ModuleView& module, const DdpOptions& options);

  /// Installs the hooks, once a shared_ptr owns this.
  void attach();

  /// Gives all ranks the parameters and buffers of one.
  void broadcast_state(int root);

  /// Takes part in the other ranks' pass, and adds nothing to the gradients that it has.
  void shadow_pass(int first_active_rank);
  void clear_gradients();

  /// The 2-norm of a gradient, with the same bits on all ranks, whether the last reduction took it
  /// or not. From the first call on, reductions do. Undefined where none can.
  at::Tensor norm_of(const at::Tensor& gradient);

  bool reduces_any(at::TensorList parameters) const;
  const DdpOptions& options() const { return options_; }
  BatchNormInterceptor* interceptor() { return interceptor_.get(); }
  int no_sync_depth = 0;

 private:
  void on_gradient(size_t index);
  void begin_pass();
  /// Returns whether there was one.
  bool finish_pass();
  void reduce(int first_active_rank);
  at::Tensor local_flags() const;
  std::vector<at::Tensor> reduce_dense(const at::Tensor& flags);
  bool can_take_norms() const;
  void average(at::TensorList gradients);
  void reduce_sparse(const at::Tensor& parameter);

  std::shared_ptr<Job> job_;
  DdpOptions options_;
  int64_t number_;
  std::vector<at::Tensor> state_;
  std::vector<at::Tensor> parameters_;
  std::unordered_set<const void*> parameter_set_;
  std::vector<bool> expects_sparse_;
  std::vector<at::Tensor> drifting_buffers_;
  std::unique_ptr<BatchNormInterceptor> interceptor_;
  std::array<std::unique_ptr<Transport>, 2> channels_;

  std::mutex mutex_;
  std::vector<bool> takes_part_;
  std::vector<at::TensorOptions> planned_for_;
  std::optional<Buckets> buckets_;
  /// Lives as long as the backward call that will end the pass.
  std::weak_ptr<void> pass_;
  bool in_pass_ = false;
  std::optional<ReducedNorms> norms_;
};

}  // namespace torchrig::detail
