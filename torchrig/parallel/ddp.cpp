#include "torchrig/parallel/ddp.h"

#include "torchrig/comm/current.h"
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
