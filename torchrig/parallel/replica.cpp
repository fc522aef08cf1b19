#include "torchrig/parallel/replica.h"

#include <unordered_set>

#include <torch/csrc/autograd/graph_task.h>

#include "torchrig/comm/collectives.h"
#include "torchrig/core/backward.h"
#include "torchrig/core/gradients.h"
#include "torchrig/core/share.h"
#include "torchrig/core/unset.h"
#include "torchrig/module/stock_layers.h"
#include "torchrig/parallel/join.h"
#include "torchrig/parallel/registry.h"
#include "torchrig/parallel/same_model.h"

namespace torchrig::detail {
namespace {

// The replicas whose outermost backward() is ending on this thread.
thread_local std::unordered_set<const Replica*> due_replicas;

// All of them are known before the first is ended, since callbacks that are asked for come last.
void end_pass_with_others(Replica& replica) {
  due_replicas.insert(&replica);
  after_backward(replica.weak_from_this(), [] {
    const auto due = std::exchange(due_replicas, {});
    Replica::end_passes([&](const Replica& any) { return due.contains(&any); });
  });
}

}  // namespace

Replica::Replica(std::shared_ptr<Team> team, const ModuleView& module, const DdpOptions& options)
    : team_(std::move(team)), options_(options), number_(agree_on_replica_number(*team_)) {
  const ModuleTree tree(module);
  std::vector<bool> expects_sparse;
  std::vector<std::pair<std::string, at::Tensor>> named;
  for (const auto* slot : tree.handles()) {
    const at::Tensor& tensor = slot->tensor;
    require_unsharded(tensor, slot->name, "Use fully_shard() in place of make_ddp(), not both.");
    const ModuleView& layer = tree.nodes[slot->node].module;
    if (&tree.slots[slot->first] == slot) state_.push_back(tensor);
    if (slot->is_parameter && (tensor.is_floating_point() || tensor.is_complex())) {
      if (team_->size() > 1) require_not_rank_local(tensor, "make_ddp()");
      index_of_.emplace(tensor.unsafeGetTensorImpl(), parameters_.size());
      parameters_.push_back(tensor);
      named.emplace_back(slot->name, tensor);
      expects_sparse.push_back(has_sparse_gradient(layer) || tensor.layout() != at::kStrided);
    }
    if (!slot->is_parameter && options.broadcast_buffers &&
        !(options.sync_batch_norm && is_batch_norm(layer))) {
      broadcast_buffers_.push_back(tensor);
    }
  }
  has_own_term_ = std::vector<std::atomic<bool>>(parameters_.size());
  if (team_->size() == 1) return;
  if (any_is_unset()) name_unset(tree.named_tensors());
  require_same_model(*team_, tree, "make_ddp",
                     concat("the DdpOptions {", options.sync_batch_norm, ", ",
                            options.broadcast_buffers, ", ", options.compress_gradients, ", ",
                            options.bucket_bytes, ", ", options.warn_of_drift, '}'));
  for (const auto& slot : tree.slots) {
    if (slot.is_parameter) static_cast<void>(team_->transport(slot.tensor.device()));  // Or throws.
  }
  if (options.sync_batch_norm) interceptor_ = std::make_shared<BatchNormInterceptor>(team_, tree);
  if (options.warn_of_drift) drift_ = std::make_unique<DriftCheck>(*team_, std::move(named));
  broadcast_state(0);
  averager_ =
      std::make_unique<Averager>(*team_, number_, parameters_, std::move(expects_sparse), options);
}

void Replica::attach() {
  register_replica(shared_from_this());
  for (size_t i = 0; averager_ && i < parameters_.size(); ++i) {
    after_gradient(parameters_[i], weak_from_this(),
                   [this, i](const at::Tensor& /*parameter*/) { on_gradient(i); });
  }
}

std::shared_ptr<Replica> Replica::add_follower(at::TensorList tensors) {
  torch::nn::Module loose;
  for (size_t i = 0; i < tensors.size(); ++i)
    loose.register_parameter(concat("loose tensor ", i), tensors[i]);
  std::shared_ptr<Replica> follower;
  try {
    follower = std::make_shared<Replica>(team_, loose, options_);
  } catch (const Error& error) {
    fail_as(error.kind(), error.what(),
            "\nA rig::Optimizer keeps the tensors outside make_ddp() equal too. If each rank is to "
            "have its own, call mark_rank_local() on them first.");
  }
  follower->leader_ = weak_from_this();
  follower->attach();
  follower->averager_->plan();
  {
    const NoInterception hidden;
    const at::NoGradGuard no_grad;
    follower->averager_->average();
  }
  const std::scoped_lock lock(mutex_);
  std::erase_if(followers_, [](const auto& weak) { return weak.expired(); });
  followers_.push_back(follower);
  return follower;
}

bool Replica::is_superseded() const {
  return has_lost_its_leader() || std::ranges::any_of(live_replicas(), [&](const auto& other) {
           return other->number_ > number_ && other->has_any(parameters_);
         });
}

void Replica::broadcast_state(int root) {
  constexpr const char* kCall = "the broadcast of the model";
  // What the root has built under SkipInit may be loaded later. The others need not load theirs.
  std::string lacking;
  for (const at::Tensor& tensor : state_) lacking += lacks_values(tensor) ? '1' : '0';
  lacking = team_->gather_text(kCall, lacking)[root];
  std::vector<at::Tensor> sent;
  for (size_t i = 0; i < state_.size(); ++i) {
    if (lacking[i] == '0') sent.push_back(state_[i]);
  }
  UnsetAccess access(sent);
  broadcast_tensors(*team_, kCall, sent, root);
  access.mark_written(sent);
}

bool Replica::has_any(at::TensorList parameters) const {
  return !has_lost_its_leader() && std::ranges::any_of(parameters, [&](const at::Tensor& p) {
    return index_of_.contains(p.unsafeGetTensorImpl());
  });
}

bool Replica::has_own_terms(at::TensorList parameters) const {
  return std::ranges::any_of(has_own_term_, [](const auto& flag) { return flag.load(); }) &&
         std::ranges::any_of(parameters, [&](const at::Tensor& p) {
           const auto found = index_of_.find(p.unsafeGetTensorImpl());
           return found != index_of_.end() && has_own_term_[found->second] && p.grad().defined();
         });
}

void Replica::forget_own_terms(at::TensorList parameters) {
  if (!has_own_terms(parameters)) return;
  for (const at::Tensor& p : parameters) {
    if (const auto found = index_of_.find(p.unsafeGetTensorImpl()); found != index_of_.end())
      has_own_term_[found->second] = false;
  }
}

// See Note [Passes].
void Replica::on_gradient(size_t index) {
  has_own_term_[index].store(true, std::memory_order_relaxed);
  const auto leader = leader_ ? leader_->lock() : nullptr;
  if (has_lost_its_leader() || (leader ? *leader : *this).no_sync_depth > 0) return;
  const std::scoped_lock lock(mutex_);
  const NoInterception hidden;
  const at::NoGradGuard no_grad;
  open_pass();
  // Finished ranks cannot follow buckets and BatchNorm at the same time.
  if (!is_joining_) averager_->ready(index);
}

void Replica::open_pass() {
  const int backward = torch::autograd::get_current_graph_task_id();
  if (std::exchange(last_backward_, backward) == backward && in_pass_) return;
  averager_->plan();
  is_joining_ = Joining::on(*team_) != nullptr;
  in_pass_ = true;
  after_backward(weak_from_this(), [this] { end_pass_with_others(*this); });
  for (const auto& weak : followers_) {
    if (const auto follower = weak.lock()) {
      const std::scoped_lock lock(follower->mutex_);
      follower->open_pass();
    }
  }
}

// One order for all ranks, whichever model backward reached first on each.
void Replica::end_passes(const std::function<bool(const Replica&)>& chosen) {
  std::vector<Joining*> joins;
  for (const auto& replica : live_replicas()) {
    if (!replica->in_pass_ || !chosen(*replica)) continue;
    replica->end_pass();
    Joining* joining = Joining::on(*replica->team_);
    if (joining != nullptr && std::ranges::count(joins, joining) == 0) joins.push_back(joining);
  }
  for (Joining* joining : joins) joining->end_backward();
}

void Replica::end_pass() {
  const std::scoped_lock lock(mutex_);
  in_pass_ = false;
  reduce(announce(*team_, Announcement::kGradients, number_));
}

void Replica::shadow_pass(int first_active_rank) {
  const std::scoped_lock lock(mutex_);
  in_pass_ = false;
  averager_->plan();
  reduce(first_active_rank);
}

void Replica::reduce(int first_active_rank) {
  const NoInterception hidden;
  const at::NoGradGuard no_grad;
  averager_->average();
  for (auto& flag : has_own_term_) flag.store(false, std::memory_order_relaxed);
  broadcast_tensors(*team_, "the broadcast of buffers", broadcast_buffers_, first_active_rank);
  // A finished rank need not step, so its weights may lag until join() ends.
  if (drift_ && Joining::on(*team_) == nullptr) drift_->end_pass();
}

void Replica::clear_gradients() {
  for (const at::Tensor& parameter : parameters_) parameter.mutable_grad().reset();
}

at::Tensor Replica::norm_of(const at::Tensor& gradient) {
  const std::scoped_lock lock(mutex_);
  return averager_ ? averager_->norm_of(gradient) : at::Tensor();
}

}  // namespace torchrig::detail
