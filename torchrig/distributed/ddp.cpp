#include "torchrig/distributed/ddp.h"

#include <torch/csrc/jit/runtime/graph_executor.h>

#include "torchrig/core/text.h"
#include "torchrig/core/warnings.h"
#include "torchrig/distributed/replica.h"
#include "torchrig/module/ties.h"

namespace torchrig {

std::shared_ptr<detail::Replica> detail::make_replica(const ModuleView& module,
                                                      const DdpOptions& options) {
  for (const std::string& name : find_orphans(module)) {
    rank_zero_warn(concat("The parameter ", quote(name),
                          " is an orphan: its layer's member was assigned another tensor, so it is "
                          "counted and saved, but never trained. To tie weights, use tie()."));
  }
  auto job = Job::for_call("make_ddp");
  if (!job) return nullptr;
  auto replica = std::make_shared<Replica>(std::move(job), module, options);
  replica->attach();
  return replica;
}

struct detail::ReplicaScope::State {
  explicit State(BatchNormInterceptor& batch_norm) : interceptor(batch_norm), scope(batch_norm) {}
  BatchNormInterceptor& interceptor;
  InterceptScope scope;
  // TorchScript's optimiser would replace BatchNorm with a local one that has its own backward.
  torch::jit::GraphOptimizerEnabledGuard plain_graphs{false};
};

detail::ReplicaScope::ReplicaScope(Replica* replica) {
  if (replica != nullptr && replica->interceptor() != nullptr &&
      !c10::InferenceMode::is_enabled()) {
    state_ = std::make_unique<State>(*replica->interceptor());
  }
}

detail::ReplicaScope::~ReplicaScope() {
  if (state_) state_->interceptor.restore_flag();
}

NoSync::NoSync(std::shared_ptr<detail::Replica> replica) : replica_(std::move(replica)) {
  if (replica_) ++replica_->no_sync_depth;
}

NoSync::~NoSync() {
  if (replica_) --replica_->no_sync_depth;
}

void join(const std::function<void()>& loop, const std::function<void()>& step) {
  detail::Joining::run(nullptr, loop, step);
}

}  // namespace torchrig
