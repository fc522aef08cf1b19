#include "torchrig/sharding/fully_sharded_reducer.h"

#include <ATen/ATen.h>

#include "torchrig/core/gradients.h"
#include "torchrig/core/tensors.h"
#include "torchrig/parallel/square_sum.h"
#include "torchrig/sharding/reductions.h"
#include "torchrig/sharding/transfer_scheduler.h"
#include "torchrig/sharding/unobserved.h"

namespace torchrig::detail {

void FullyShardedReducer::claim(std::vector<at::Tensor> parameters) {
  std::vector<Member> members;
  std::unordered_set<const Share*> seen;
  std::shared_ptr<ShareHolders> holders = holders_;
  for (const at::Tensor& parameter : parameters) {
    ShardedModel::Use use = ShardedModel::find(parameter);
    if (!use) {
      require_unsharded(parameter, {}, "Its wrapper has gone: keep what fully_shard() returns.");
      fail("This optimizer has fully sharded parameters, and a ", parameter.toString(),
           parameter.sizes(),
           " that is not. Register that in the module before fully_shard(), or give it an "
           "optimizer of its own.");
    }
    if (!holders) holders = use.model->holders;
    if (&use.model->scheduler() != &holders->scheduler() ||
        use.model->holders->all() != holders->all()) {
      fail(
          "These parameters belong to models that were sharded on different communicators. Give "
          "each communicator's models an optimizer of their own.");
    }
    if (std::ranges::none_of(use.weight().handles, [&](auto& h) { return h.is_same(parameter); })) {
      fail("This optimizer has a view of ", quote(use.weight().share->name()),
           ", which is fully sharded. Give it the parameter itself.");
    }
    const bool is_first = seen.insert(use.weight().share.get()).second;
    members.push_back({std::move(use), is_first});
  }
  models_.clear();
  identity_ = 0;
  for (const Member& member : members) {
    models_.emplace(member.use.model->number, member.use.model);
    identity_ = c10::get_hash(identity_, member.use.model->number, member.use.index);
  }
  holders_ = std::move(holders);
  members_ = std::move(members);
  parameters_ = std::move(parameters);
}

bool FullyShardedReducer::clear(const at::Tensor& parameter, bool set_to_none) {
  const ShardedModel::Use use = ShardedModel::find(parameter);
  if (!use) return false;
  const auto lock = use.model->scheduler().lock();
  const Unobserved plain;
  if (!set_to_none) use.model->scheduler().forget_weights();
  use.weight().gradient.clear(set_to_none);
  return true;
}

void FullyShardedReducer::settle(Stage stage) {
  const Unobserved plain;
  holders_->scheduler().settle(identity_ + static_cast<uint64_t>(stage));
  if (stage == Stage::kAfterStep) return;
  for (const auto& entry : models_) average_over_teams(*entry.second);
}

Reducer::Gradients FullyShardedReducer::gradients(bool with_norms) {
  settle(Stage::kReading);
  Gradients result;
  for (const Member& member : members_) {
    const at::Tensor values = member.gradient();
    if (!values.defined()) continue;
    result.tensors.push_back(values);
    at::Tensor& norm = result.norms.emplace_back();
    if (with_norms && holders_->team().job().has_fast_kernels() && values.numel() > 0 &&
        SquareSum::supports(values)) {
      SquareSum sum(values, 1);
      sum.add(values, {0, values.numel()});
      norm = sum.norm();
    }
  }
  return result;
}

at::Tensor FullyShardedReducer::whole_norm(const at::Tensor& own, double norm_type) {
  Team& team = holders_->team();
  if (team.size() == 1) return own;
  const at::Tensor all = team.all_gather("clip_grad_norm", own.to(device(), at::kDouble));
  return at::linalg_vector_norm(all, norm_type)
      .to(parameters_[0].is_floating_point() ? parameters_[0].scalar_type() : at::kFloat);
}

void FullyShardedReducer::scale(const Gradients& gradients, const at::Tensor& factor) {
  scale_gradients(gradients.tensors, factor);
}

void FullyShardedReducer::step_shares() {
  std::vector<at::Tensor> blanks;
  blanks.reserve(parameters_.size());
  const AtExit put_back([&] {
    for (size_t i = 0; i < blanks.size(); ++i) {
      replace_data(parameters_[i], members_[i].use.weight().blank);
      parameters_[i].mutable_grad() = blanks[i];
    }
  });
  for (size_t i = 0; i < parameters_.size(); ++i) {
    Share& share = *members_[i].use.weight().share;
    const at::Tensor gradient = members_[i].gradient();
    replace_data(parameters_[i], gradient.defined() ? share.values_to_write() : share.memory());
    blanks.push_back(std::exchange(parameters_[i].mutable_grad(), gradient));
  }
  stepper_.step_whole();
}

void FullyShardedReducer::step() {
  const Unobserved plain;
  for (const Member& member : members_) static_cast<void>(member.use.weight().share->values());
  settle(Stage::kBeforeStep);
  try {
    step_shares();
    if (std::ranges::any_of(models_, [](const auto& entry) { return entry.second->is_common; }))
      settle(Stage::kAfterStep);
  } catch (const std::exception& error) {
    for (const Member& member : members_) {
      if (!member.gradient().defined()) continue;
      member.use.weight().share->lose_values(
          "is half stepped, since a step failed. Resume from a checkpoint. The cause: " +
          reason(error));
    }
    throw;
  }
}

at::Tensor FullyShardedReducer::kept_state(const at::Tensor& whole) const {
  const Range own = kept_range(whole.numel());
  return flat_view(whole).slice(0, own.begin, own.end).clone();
}

at::Tensor FullyShardedReducer::whole_state(const at::Tensor& parameter,
                                            const at::Tensor& kept) const {
  return holders_->gather_flat("state_dict() of a fully sharded model", parameter.numel(), kept)
      .as_strided(parameter.sizes(), parameter.strides());
}

}  // namespace torchrig::detail
