#include "torchrig/parallel/reducer.h"

#include <ATen/ATen.h>

#include "torchrig/comm/current.h"
#include "torchrig/core/backward.h"
#include "torchrig/core/share.h"
#include "torchrig/parallel/averaging_reducer.h"
#include "torchrig/parallel/join.h"
#include "torchrig/parallel/registry.h"
#include "torchrig/parallel/replica.h"
#include "torchrig/parallel/zero_reducer.h"

namespace torchrig::detail {

std::shared_ptr<Reducer> Reducer::make(Stepper& stepper, at::TensorList parameters, bool sharded,
                                       const std::optional<Communicator>& ranks) {
  if (sharded) {
    const auto replica = ranks ? nullptr : replica_of(parameters);
    auto team = replica ? replica->team() : team_or_world(ranks, "A sharded optimizer");
    if (team && team->size() > 1) return std::make_shared<ZeroReducer>(stepper, std::move(team));
  }
  return std::make_shared<AveragingReducer>(stepper);
}

void Reducer::require_whole(at::TensorList parameters) {
  for (const at::Tensor& parameter : parameters) {
    require_unsharded(parameter, {},
                      "Make its rig::Optimizer after fully_shard(), for such parameters alone.");
  }
}

void Reducer::before_use() {
  // Outside backward, only a pass that threw is still open. See Note [Passes].
  if (!is_in_backward())
    Replica::end_passes([&](const Replica& replica) { return replica.has_any(parameters_); });
  if (Joining* joining = Joining::for_reducer(this)) joining->before_use(Announcement::kStep);
  cover_loose_tensors();
}

void Reducer::before_clearing() {
  if (Joining* joining = Joining::for_reducer(this)) joining->before_use(Announcement::kZeroGrad);
}

at::Tensor Reducer::on_any_rank(const at::Tensor& here) const {
  const auto ranks = team();
  // In join() a finished rank need not step. But whole gradients are equal, and decide alike.
  if (!ranks || ranks->size() == 1 || (!is_sharded() && Joining::on(*ranks) != nullptr))
    return here;
  const at::Tensor anywhere =
      here.to(ranks->serves(here.device()) ? here.device() : at::kCPU, at::kLong);
  ranks->all_reduce("the overflow check", anywhere, Reduce::Max);
  return anywhere.to(here.options());
}

at::Tensor Reducer::mean_loss(const at::Tensor& loss) const {
  const auto ranks = team();
  if (!ranks || ranks->size() == 1 || !loss.defined()) return loss;
  return (announced_sum(*ranks, loss.detach().to(at::kDouble)) / ranks->size())
      .to(loss.scalar_type());
}

bool Reducer::is_first_rank() const {
  const auto ranks = team();
  return !ranks || ranks->rank() == 0;
}

void Reducer::join(const std::function<void()>& loop, const std::function<void()>& step) const {
  const auto ranks = team();
  Joining::run(ranks ? ranks : team_or_world({}, "join"), this, loop, step);
}

bool Reducer::has_finished() const {
  const auto ranks = team();
  const Joining* joining = ranks ? Joining::on(*ranks) : nullptr;
  return joining != nullptr && joining->has_finished();
}

}  // namespace torchrig::detail
