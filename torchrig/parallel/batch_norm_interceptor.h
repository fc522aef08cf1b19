#pragma once

#include <optional>
#include <unordered_map>

#include <torch/csrc/jit/runtime/graph_executor.h>

#include "torchrig/comm/team.h"
#include "torchrig/core/intercept.h"
#include "torchrig/module/tree.h"
#include "torchrig/parallel/row_check_bypass.h"

namespace torchrig::detail {

/// Replaces a module's calls to aten::batch_norm with sync_batch_norm(). InstanceNorm calls that
/// operator from within its own, where no interceptor looks, so it stays local.
///
/// It is also on wherever backward runs a part of the forward pass again: in recompute(), and in an
/// autograd function of the program's own. One thread trains the module at a time.
class BatchNormInterceptor : public Interceptor,
                             public std::enable_shared_from_this<BatchNormInterceptor> {
 public:
  BatchNormInterceptor(std::shared_ptr<Team> team, const ModuleTree& tree);

  void intercept(OperatorCall& call) override;
  std::shared_ptr<Interceptor> for_recomputation() override { return shared_from_this(); }
  void leave() noexcept override { bypass_.end(); }

 private:
  bool take_over(OperatorCall& call);
  void follow_into_backward();

  std::shared_ptr<Team> team_;
  ModuleView root_;
  /// The BatchNorm layer for each of their parameters and buffers.
  std::unordered_map<const void*, ModuleView> layers_;
  RowCheckBypass bypass_;
};

/// Turns a BatchNormInterceptor on for this thread.
class BatchNormScope : Immovable {
 public:
  /// `may_record` says whether a graph can be built in the scope.
  [[nodiscard]] BatchNormScope(BatchNormInterceptor& interceptor, bool may_record);
  ~BatchNormScope();

 private:
  std::optional<uint64_t> outer_first_node_;
  InterceptScope scope_;
  // TorchScript's optimiser would replace BatchNorm with a local one that has its own backward.
  torch::jit::GraphOptimizerEnabledGuard plain_graphs_{false};
};

}  // namespace torchrig::detail
