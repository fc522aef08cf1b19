#pragma once

#include <torch/csrc/jit/runtime/graph_executor.h>

#include "torchrig/sharding/transfer_scheduler.h"

// Note [Gathering]
// In forward, an interceptor holds the weights among each operator's arguments. Backward runs
// outside all scopes, so there a weight is held when a node unpacks it, by a hook that was put on
// it when it was saved. A node that saved no weight, such as an embedding's, gathers nothing.
//
// Autocast would save its cast of each weight for backward, and so a whole model. So where it asks
// for one it gets a twin, which is gathered in that dtype, and comes and goes as a weight does.
namespace torchrig::detail {

/// The interceptor of one outermost call through a wrapper, and of the recomputations of its parts.
/// It serves the weights of any fully sharded model. See Note [Gathering].
class Gathering : public Interceptor, public std::enable_shared_from_this<Gathering> {
 public:
  void intercept(OperatorCall& call) override;
  std::shared_ptr<Interceptor> for_recomputation() override { return shared_from_this(); }

  void begin_using(const std::shared_ptr<ShardedModel>& model);
  /// Waits for the other ranks of each team whose weights the call has used.
  void finish();
  void abandon() noexcept;

 private:
  class WithinAutocast;

  void hold_and_proceed(OperatorCall& call, const std::vector<ShardedModel::Use>& uses);

  Phase phase_ = at::GradMode::is_enabled() ? Phase::kForward : Phase::kEvaluation;
  uint64_t first_node_ = at::sequence_number::peek();
  /// For TorchScript's forks.
  std::mutex mutex_;
  std::vector<std::shared_ptr<ShardedModel>> used_;
};

/// Turns a Gathering on for this thread, unless one is on.
class GatheringScope : Immovable {
 public:
  [[nodiscard]] GatheringScope();
  ~GatheringScope();

  /// This thread's, or null.
  static Gathering* current();

  /// Ends a call that has not thrown.
  void finish();

 private:
  std::shared_ptr<Gathering> gathering_;
  std::optional<InterceptScope> scope_;
  // TorchScript's optimiser would fuse operators into kernels that read weights unseen.
  torch::jit::GraphOptimizerEnabledGuard plain_graphs_{false};
};

}  // namespace torchrig::detail
