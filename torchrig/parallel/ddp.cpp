#include "torchrig/parallel/ddp.h"

#include "torchrig/comm/current.h"
#include "torchrig/core/share.h"
#include "torchrig/core/text.h"
#include "torchrig/core/warnings.h"
#include "torchrig/module/ties.h"
#include "torchrig/parallel/join.h"
#include "torchrig/parallel/registry.h"
#include "torchrig/parallel/replica.h"

namespace torchrig {

std::shared_ptr<detail::Replica> detail::make_replica(const ModuleView& module,
                                                      const DdpOptions& options,
                                                      const std::optional<Communicator>& ranks) {
  for (const std::string& name : find_orphans(module)) {
    if (!is_first_rank(ranks)) break;
    warn(concat("The parameter ", quote(name),
                " is an orphan: its layer's member was assigned another tensor, so it is "
                "counted and saved, but never trained. To tie weights, use tie()."));
  }
  auto team = ranks ? ranks->detail_team() : team_or_world({}, "make_ddp");
  if (!team || team->job().launch.size == 1) return nullptr;
  auto replica = std::make_shared<Replica>(std::move(team), module, options);
  replica->attach();
  return replica;
}

detail::ReplicaScope::ReplicaScope(Replica* replica) {
  if (replica != nullptr && replica->interceptor() != nullptr && !c10::InferenceMode::is_enabled())
    batch_norm_ =
        std::make_unique<BatchNormScope>(*replica->interceptor(), at::GradMode::is_enabled());
}

detail::ReplicaScope::~ReplicaScope() = default;

NoSync::NoSync(std::shared_ptr<detail::Replica> replica) : replica_(std::move(replica)) {
  if (replica_) ++replica_->no_sync_depth;
}

NoSync::~NoSync() {
  if (replica_) --replica_->no_sync_depth;
}

void mark_rank_local(const at::Tensor& tensor) {
  const auto replica = detail::replica_of(tensor);
  if ((replica && replica->team()->size() > 1) || detail::Claim::team_of(tensor) != nullptr ||
      detail::Share::of(tensor)) {
    detail::fail("A tensor of shape ", tensor.sizes(),
                 " is kept equal on all ranks already. Call mark_rank_local() before making its "
                 "optimizer, and keep it out of wrapped modules.");
  }
  detail::set_rank_local(tensor);
}

void mark_rank_local(const ModuleView& module) {
  for (const auto& slot : detail::ModuleTree(module).slots) {
    if (slot.is_parameter) mark_rank_local(slot.tensor);
  }
}

void join(const std::function<void()>& loop, const std::function<void()>& step) {
  std::shared_ptr<detail::Team> team;
  for (const auto& replica : detail::live_replicas()) {
    if (team && team != replica->team()) {
      detail::fail(
          "This rank has models on several communicators, so join() cannot tell whom to "
          "wait for. Pass it the communicator, or the optimizer.");
    }
    team = replica->team();
  }
  detail::Joining::run(team ? team : detail::team_or_world({}, "join"), nullptr, loop, step);
}

void join(const Communicator& ranks, const std::function<void()>& loop,
          const std::function<void()>& step) {
  detail::Joining::run(ranks.detail_team(), nullptr, loop, step);
}

}  // namespace torchrig
