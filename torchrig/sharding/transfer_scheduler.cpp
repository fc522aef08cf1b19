#include "torchrig/sharding/transfer_scheduler.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include "torchrig/comm/collectives.h"
#include "torchrig/core/backward.h"
#include "torchrig/core/storage.h"
#include "torchrig/sharding/reductions.h"
#include "torchrig/sharding/unobserved.h"

namespace torchrig::detail {
namespace {

// In the order in which they were made, which is the same on all their ranks.
struct SchedulerList {
  std::mutex mutex;
  std::vector<std::weak_ptr<TransferScheduler>> all;
};

SchedulerList& scheduler_list() {
  static auto& list = *new SchedulerList;
  return list;
}

std::vector<std::shared_ptr<TransferScheduler>> live_schedulers() {
  std::vector<std::shared_ptr<TransferScheduler>> live;
  const std::scoped_lock lock(scheduler_list().mutex);
  std::erase_if(scheduler_list().all, [](const auto& weak) { return weak.expired(); });
  for (const auto& weak : scheduler_list().all) {
    if (auto scheduler = weak.lock()) live.push_back(std::move(scheduler));
  }
  return live;
}

}  // namespace

std::shared_ptr<TransferScheduler> TransferScheduler::of(const std::shared_ptr<Team>& team) {
  std::shared_ptr<TransferScheduler> found;
  for (const auto& scheduler : live_schedulers()) {
    if (scheduler->team_ == team) found = scheduler;
  }
  // A stray tensor may have kept an earlier one alive on some ranks only.
  const at::Tensor lacks_one = at::tensor(int64_t{found ? 0 : 1});
  if (team->size() > 1) team->all_reduce("fully_shard", lacks_one, Reduce::Max, true);
  if (lacks_one.item<int64_t>() == 0) return found;
  auto made = std::make_shared<TransferScheduler>(team);
  const std::scoped_lock lock(scheduler_list().mutex);
  std::erase_if(scheduler_list().all, [&](const auto& weak) { return weak.lock() == found; });
  scheduler_list().all.push_back(made);
  return made;
}

void TransferScheduler::serve_until_all_are_idle(const Team& ranks) {
  for (const auto& scheduler : live_schedulers()) {
    const auto lock = scheduler->lock();
    if (!scheduler->models_.empty() &&
        std::ranges::includes(ranks.world_ranks(), scheduler->team_->world_ranks()))
      scheduler->finish({Phase::kIdle});
  }
}

void TransferScheduler::add(ShardedModel& model) {
  const std::scoped_lock lock(mutex_);
  if (!model.is_common && !comm_stream_) {
    comm_stream_ = std::make_unique<CommStream>(*team_);
    buckets_ = std::make_unique<GatherBuckets>(*comm_stream_);
  }
  model.number = ++next_number_;
  models_[model.number] = model.weak_from_this();
}

void TransferScheduler::remove(const ShardedModel& model) {
  const std::scoped_lock lock(mutex_);
  node_holds_.remove_if([&](const NodeHold& held) { return &held.hold.model_ == &model; });
  std::erase_if(waiting_, [&](const WeightId& id) { return id.model == model.number; });
  reduced_.erase(model.number);
  if (buckets_) buckets_->drop(model.number);
  models_.erase(model.number);
}

std::shared_ptr<ShardedModel> TransferScheduler::find_model(int64_t number) const {
  const auto found = models_.find(number);
  return found != models_.end() ? found->second.lock() : nullptr;
}

TransferRequest TransferScheduler::negotiate(const TransferRequest& own) {
  const Unobserved plain;
  const TransferRequest all = negotiation_.run(own);
  try {
    serve(all, own);
  } catch (const std::exception& error) {
    // The others have started these transfers, and would pair them with this rank's later ones.
    if (team_->size() > 1) team_->watch().abandon(reason(error));
    if (comm_stream_) comm_stream_->abandon(reason(error));
    throw;
  }
  return all;
}

void TransferScheduler::serve(const TransferRequest& all, const TransferRequest& own) {
  const auto model_of = [&](int64_t number) {
    auto model = find_model(number);
    if (!model) fail("Another rank uses a fully sharded model whose wrapper this one has dropped.");
    return model;
  };
  for (const GatherBucketId& id : all.fetch)
    buckets_->fetch(id, *model_of(id.model), std::ranges::count(own.fetch, id) > 0);
  std::map<int64_t, std::vector<size_t>> to_reduce;
  for (const WeightId& id : all.reduce) to_reduce[id.model].push_back(id.index);
  for (const auto& [number, indices] : to_reduce) {
    const auto model = model_of(number);
    // One reduction at a time, so that terms do not pile up behind a slow network.
    if (comm_stream_) comm_stream_->wait(last_reduction_);
    last_reduction_ =
        std::max(last_reduction_,
                 reduce_terms(*model, indices, model->is_common ? nullptr : comm_stream_.get()));
    reduced_.insert(number);
    for (const size_t index : indices) waiting_.erase({number, static_cast<int64_t>(index)});
  }
  if (waiting_.empty()) waiting_bytes_ = 0;
}

void TransferScheduler::finish(TransferRequest own) {
  const AtExit next_phase([&] { abandon_call(); });
  for (own.is_done = true;; own.reduce.clear()) {
    const TransferRequest all = negotiate(own);
    if (all.is_done && all.phase == own.phase) return;
  }
}

at::Tensor TransferScheduler::memory_for(ShardedModel& model, const ShardedWeight& weight,
                                         Form form, Phase phase) {
  if (model.is_common) return weight.share->common().to(weight.dtype_in(form));
  if (!weight.has_narrow_forms()) {
    const bool has_matrices = std::ranges::any_of(
        model.blocks[weight.block], [&](size_t i) { return model.weights[i].has_narrow_forms(); });
    form = has_matrices ? model.usual_form : Form::kStored;
  }
  const GatherBucketId id{model.number, static_cast<int64_t>(weight.block),
                          static_cast<int64_t>(form)};
  if (!buckets_->is_current(id))
    negotiate(
        {phase, false,
         buckets_->move_to(phase, id, std::bind_front(&TransferScheduler::find_model, this))});
  return buckets_->weight(weight.place_in_block);
}

TransferScheduler::Hold::Hold(const ShardedModel::Use& use, Phase phase)
    : model_(*use.model), weight_(use.weight()), form_(use.form) {
  TransferScheduler& scheduler = model_.scheduler();
  const std::scoped_lock lock(scheduler.mutex_);
  if (form_ == Form::kStored && weight_.share->is_gathered()) return;
  weight_.share->require_values();
  const Unobserved plain;
  model_.require_its_stream();
  if (is_in_backward()) {
    scheduler.join_pass();
    phase = Phase::kBackward;
  } else {
    scheduler.open_call_ = phase;
  }
  int& users = weight_.users[static_cast<size_t>(form_)];
  if (users == 0) {
    const at::Tensor memory = scheduler.memory_for(model_, weight_, form_, phase);
    if (form_ == Form::kStored) {
      weight_.share->bind(memory);
    } else {
      make_present(weight_.twins[static_cast<size_t>(form_)].storage(), memory);
    }
  }
  ++users;
  is_bound_ = true;
}

TransferScheduler::Hold::~Hold() {
  const std::scoped_lock lock(model_.scheduler().mutex_);
  if (!is_bound_ || --weight_.users[static_cast<size_t>(form_)] > 0) return;
  if (form_ == Form::kStored) {
    weight_.share->rest();
  } else {
    make_absent(weight_.twins[static_cast<size_t>(form_)].storage(), absence_of_twin(weight_));
  }
}

void TransferScheduler::begin_call(Phase phase) {
  const std::scoped_lock lock(mutex_);
  if (in_pass_) {
    close_gradients(true);
    abandon_call();
  }
  open_call_ = phase;
}

void TransferScheduler::end_call() {
  const std::scoped_lock lock(mutex_);
  if (open_call_) finish({*open_call_});
}

void TransferScheduler::abandon_call() {
  const std::scoped_lock lock(mutex_);
  open_call_.reset();
  if (buckets_) buckets_->end_phase();
}

void TransferScheduler::join_pass() {
  end_call();  // As in model->forward(x).sum().backward(), whose scope is still open.
  const int backward = torch::autograd::get_current_graph_task_id();
  if (std::exchange(last_backward_, backward) == backward && in_pass_) return;
  in_pass_ = true;
  for (const auto& entry : models_) {
    if (const auto model = entry.second.lock()) model->renew_hooks();
  }
  after_backward(weak_from_this(), [this] {
    const std::scoped_lock lock(mutex_);
    if (in_pass_) end_pass({Phase::kBackward});
  });
}

// A node that has started a backward pass of its own is still running.
void TransferScheduler::release_other_nodes() {
  const int task = torch::autograd::get_current_graph_task_id();
  const void* node = torch::autograd::get_current_node().get();
  node_holds_.remove_if(
      [&](const NodeHold& held) { return held.task >= task && held.node != node; });
}

void TransferScheduler::hold_for_node(const ShardedModel::Use& use) {
  const std::scoped_lock lock(mutex_);
  release_other_nodes();
  node_holds_.emplace_back(use, torch::autograd::get_current_graph_task_id(),
                           torch::autograd::get_current_node().get());
}

void TransferScheduler::open_gradient(ShardedModel& model, size_t index) {
  if (!is_in_backward()) return;
  const std::scoped_lock lock(mutex_);
  join_pass();
  release_other_nodes();
  model.weights[index].gradient.open();
}

void TransferScheduler::take_gradient(ShardedModel& model, size_t index, const at::Tensor& handle) {
  if (!is_in_backward()) return;
  const std::scoped_lock lock(mutex_);
  const Unobserved plain;
  join_pass();
  model.require_its_stream();
  ShardedWeight& weight = model.weights[index];
  weight.gradient.take_from(handle);
  if (!weight.gradient.has_term()) return;
  if (waiting_.insert({model.number, static_cast<int64_t>(index)}).second)
    waiting_bytes_ += static_cast<int64_t>(weight.blank.nbytes());
  const auto is_ready = [&](size_t i) {
    return model.weights[i].gradient.has_term() ||
           std::ranges::none_of(model.weights[i].handles, &at::Tensor::requires_grad);
  };
  if (waiting_bytes_ >= model.options.block_bytes ||
      std::ranges::all_of(model.blocks[weight.block], is_ready))
    negotiate({Phase::kBackward, false, {}, {waiting_.begin(), waiting_.end()}});
}

void TransferScheduler::close_gradients(bool backward_threw) {
  const Unobserved plain;
  node_holds_.clear();
  waiting_.clear();
  waiting_bytes_ = 0;
  for (const auto& [number, weak] : models_) {
    const auto model = weak.lock();
    for (int64_t i = 0; model && i < std::ssize(model->weights); ++i) {
      GradientShare& gradient = model->weights[i].gradient;
      gradient.close(backward_threw);
      if (gradient.has_term()) waiting_.insert({number, i});
    }
  }
}

void TransferScheduler::end_pass(TransferRequest own) {
  const Unobserved plain;
  close_gradients(own.phase != Phase::kBackward);
  own.reduce = {waiting_.begin(), waiting_.end()};
  finish(std::move(own));
  in_pass_ = false;
  if (comm_stream_) comm_stream_->wait_for_all();
  for (const int64_t number : std::exchange(reduced_, {})) {
    if (const auto model = find_model(number))
      broadcast_tensors(*team_, "the broadcast of buffers", model->broadcast_buffers, 0);
  }
}

void TransferScheduler::settle(uint64_t subject) {
  const std::scoped_lock lock(mutex_);
  end_call();
  end_pass({.phase = Phase::kStep, .subject = subject});
}

void TransferScheduler::forget_weights() {
  const std::scoped_lock lock(mutex_);
  node_holds_.clear();
  if (buckets_) buckets_->clear();
}

}  // namespace torchrig::detail
