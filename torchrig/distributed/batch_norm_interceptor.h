#pragma once

#include <unordered_map>

#include "torchrig/core/intercept.h"
#include "torchrig/distributed/job.h"
#include "torchrig/module/tree.h"

namespace torchrig::detail {

/// Replaces a module's calls to aten::batch_norm with sync_batch_norm(). InstanceNorm calls that
/// operator from within its own, where no interceptor looks, so it stays local.
class BatchNormInterceptor : public Interceptor {
 public:
  BatchNormInterceptor(Job& job, const ModuleTree& tree);
  void intercept(OperatorCall& call) override;

  /// Must be called when an intercepted scope ends.
  void restore_flag();

 private:
  void note_counted_batch(const at::Tensor& counter);
  bool take_over(OperatorCall& call);

  Job& job_;
  ModuleView root_;
  /// The BatchNorm layer for each of their parameters and buffers.
  std::unordered_map<const void*, ModuleView> layers_;
  torch::nn::Module* disguised_ = nullptr;
};

}  // namespace torchrig::detail
