#include "torchrig/parallel/replica.h"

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
      parameters_.push_back(tensor);
      parameter_set_.insert(tensor.unsafeGetTensorImpl());
      named.emplace_back(slot->name, tensor);
      expects_sparse.push_back(has_sparse_gradient(layer) || tensor.layout() != at::kStrided);
    }
    if (!slot->is_parameter && options.broadcast_buffers &&
        !(options.sync_batch_norm && is_batch_norm(layer))) {
      broadcast_buffers_.push_back(tensor);
    }
  }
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
  return std::ranges::any_of(parameters, [&](const at::Tensor& p) {
    return parameter_set_.contains(p.unsafeGetTensorImpl());
  });
}

// See Note [Passes].
void Replica::on_gradient(size_t index) {
  has_own_terms_ = true;
  if (no_sync_depth > 0) return;
  const std::scoped_lock lock(mutex_);
  const NoInterception hidden;
  const at::NoGradGuard no_grad;
  const int backward = torch::autograd::get_current_graph_task_id();
  if (std::exchange(last_backward_, backward) != backward || !in_pass_) {
    averager_->plan();
    is_joining_ = Joining::on(*team_) != nullptr;
    in_pass_ = true;
    after_backward(weak_from_this(), [this] { end_pass_with_others(*this); });
  }
  // Finished ranks cannot follow buckets and BatchNorm at the same time.
  if (!is_joining_) averager_->ready(index);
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
  has_own_terms_ = false;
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
