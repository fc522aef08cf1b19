#include "torchrig/parallel/averaging_reducer.h"

#include "torchrig/core/gradients.h"
#include "torchrig/module/overlap.h"
#include "torchrig/parallel/registry.h"
#include "torchrig/parallel/replica.h"

namespace torchrig::detail {

void AveragingReducer::cover_loose_tensors() {
  std::erase_if(followers_, [](const auto& follower) { return follower->is_superseded(); });
  const auto replicas = live_replicas();
  if (replicas.empty()) return;
  std::vector<at::Tensor> loose;
  for (const at::Tensor& parameter : parameters_) {
    if (parameter.requires_grad() && is_stray(parameter, replicas)) loose.push_back(parameter);
  }
  if (const auto leader = loose.empty() ? nullptr : replica_of(parameters_);
      leader && leader->checks_drift())
    followers_.push_back(leader->add_follower(loose));
}

void AveragingReducer::before_clearing() {
  Reducer::before_clearing();
  for (const auto& replica : live_replicas()) replica->forget_own_terms(parameters_);
}

Reducer::Gradients AveragingReducer::gradients(bool with_norms) {
  Gradients result;
  std::vector<at::Tensor>& list = result.tensors;
  for (const at::Tensor& parameter : parameters_) {
    if (parameter.grad().defined()) list.push_back(parameter.grad());
  }
  // Autograd can give two parameters one gradient, which must not be scaled twice.
  for (const auto& set : overlap_sets(list)) {
    for (size_t i = 1; i < set.size(); ++i) replace_data(list[set[i]], list[set[i]].clone());
  }
  if (const auto replica = with_norms ? replica_of(parameters_) : nullptr) {
    for (const at::Tensor& gradient : list) result.norms.push_back(replica->norm_of(gradient));
  }
  return result;
}

void AveragingReducer::scale(const Gradients& gradients, const at::Tensor& factor) {
  scale_gradients(gradients.tensors, factor);
}

void AveragingReducer::step() {
  require_averaged(parameters_);
  stepper_.step_whole();
}

std::shared_ptr<Team> AveragingReducer::team() const {
  const auto replica = replica_of(parameters_);
  return replica ? replica->team() : nullptr;
}

}  // namespace torchrig::detail
