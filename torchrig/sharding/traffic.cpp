#include "torchrig/sharding/traffic.h"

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
struct TrafficList {
  std::mutex mutex;
  std::vector<std::weak_ptr<Traffic>> all;
};

TrafficList& traffic_list() {
  static auto& list = *new TrafficList;
  return list;
}

std::vector<std::shared_ptr<Traffic>> live_traffic() {
  std::vector<std::shared_ptr<Traffic>> live;
  const std::scoped_lock lock(traffic_list().mutex);
  std::erase_if(traffic_list().all, [](const auto& weak) { return weak.expired(); });
  for (const auto& weak : traffic_list().all) {
    if (auto traffic = weak.lock()) live.push_back(std::move(traffic));
  }
  return live;
}

}  // namespace

std::shared_ptr<Traffic> Traffic::of(const std::shared_ptr<Team>& team) {
  std::shared_ptr<Traffic> found;
  for (const auto& traffic : live_traffic()) {
    if (traffic->team_ == team) found = traffic;
  }
  // A stray tensor may have kept an earlier one alive on some ranks only.
  const at::Tensor lacks_one = at::tensor(int64_t{found ? 0 : 1});
  if (team->size() > 1) team->all_reduce("fully_shard", lacks_one, Reduce::Max, true);
  if (lacks_one.item<int64_t>() == 0) return found;
  auto made = std::make_shared<Traffic>(team);
  const std::scoped_lock lock(traffic_list().mutex);
  std::erase_if(traffic_list().all, [&](const auto& weak) { return weak.lock() == found; });
  traffic_list().all.push_back(made);
  return made;
}

void Traffic::serve_until_all_are_idle(const Team& ranks) {
  for (const auto& traffic : live_traffic()) {
    const auto lock = traffic->lock();
    if (!traffic->models_.empty() &&
        std::ranges::includes(ranks.world_ranks(), traffic->team_->world_ranks()))
      traffic->finish({Phase::kIdle});
  }
}

void Traffic::add(ShardedModel& model) {
  const std::scoped_lock lock(mutex_);
  if (!model.is_common && !lane_) {
    lane_ = std::make_unique<Lane>(*team_);
    parcels_ = std::make_unique<Parcels>(*lane_);
  }
  model.number = ++next_number_;
  models_[model.number] = model.weak_from_this();
}

void Traffic::remove(const ShardedModel& model) {
  const std::scoped_lock lock(mutex_);
  node_holds_.remove_if([&](const NodeHold& held) { return &held.hold.model_ == &model; });
  std::erase_if(waiting_, [&](const WeightId& id) { return id.model == model.number; });
  reduced_.erase(model.number);
  if (parcels_) parcels_->drop(model.number);
  models_.erase(model.number);
}

std::shared_ptr<ShardedModel> Traffic::find_model(int64_t number) const {
  const auto found = models_.find(number);
  return found != models_.end() ? found->second.lock() : nullptr;
}

Wish Traffic::take_turn(const Wish& own) {
  const Unobserved plain;
  const Wish all = turns_.take(own);
  try {
    serve(all, own);
  } catch (const std::exception& error) {
    // The others have started these transfers, and would pair them with this rank's later ones.
    if (team_->size() > 1) team_->watch().abandon(reason(error));
    if (lane_) lane_->abandon(reason(error));
    throw;
  }
  return all;
}

void Traffic::serve(const Wish& all, const Wish& own) {
  const auto model_of = [&](int64_t number) {
    auto model = find_model(number);
    if (!model) fail("Another rank uses a fully sharded model whose wrapper this one has dropped.");
    return model;
  };
  for (const ParcelId& id : all.fetch)
    parcels_->fetch(id, *model_of(id.model), std::ranges::count(own.fetch, id) > 0);
  std::map<int64_t, std::vector<size_t>> to_reduce;
  for (const WeightId& id : all.reduce) to_reduce[id.model].push_back(id.index);
  for (const auto& [number, indices] : to_reduce) {
    const auto model = model_of(number);
    // One reduction at a time, so that terms do not pile up behind a slow network.
    if (lane_) lane_->wait(last_reduction_);
    last_reduction_ = std::max(
        last_reduction_, reduce_terms(*model, indices, model->is_common ? nullptr : lane_.get()));
    reduced_.insert(number);
    for (const size_t index : indices) waiting_.erase({number, static_cast<int64_t>(index)});
  }
  if (waiting_.empty()) waiting_bytes_ = 0;
}

void Traffic::finish(Wish own) {
  const AtExit next_phase([&] { abandon_call(); });
  for (own.is_done = true;; own.reduce.clear()) {
    const Wish all = take_turn(own);
    if (all.is_done && all.phase == own.phase) return;
  }
}

at::Tensor Traffic::memory_for(ShardedModel& model, const ShardedWeight& weight, Form form,
                               Phase phase) {
  if (model.is_common) return weight.share->common().to(weight.dtype_in(form));
  if (!weight.has_narrow_forms()) {
    const bool has_matrices = std::ranges::any_of(
        model.blocks[weight.block], [&](size_t i) { return model.weights[i].has_narrow_forms(); });
    form = has_matrices ? model.usual_form : Form::kStored;
  }
  const ParcelId id{model.number, static_cast<int64_t>(weight.block), static_cast<int64_t>(form)};
  if (!parcels_->is_current(id))
    take_turn(
        {phase, false, parcels_->move_to(phase, id, std::bind_front(&Traffic::find_model, this))});
  return parcels_->weight(weight.place_in_block);
}

Traffic::Hold::Hold(const ShardedModel::Use& use, Phase phase)
    : model_(*use.model), weight_(use.weight()), form_(use.form) {
  Traffic& traffic = model_.traffic();
  const std::scoped_lock lock(traffic.mutex_);
  if (form_ == Form::kStored && weight_.share->is_gathered()) return;
  weight_.share->require_values();
  const Unobserved plain;
  model_.require_its_stream();
  if (is_in_backward()) {
    traffic.join_pass();
    phase = Phase::kBackward;
  } else {
    traffic.open_call_ = phase;
  }
  int& users = weight_.users[static_cast<size_t>(form_)];
  if (users == 0) {
    const at::Tensor memory = traffic.memory_for(model_, weight_, form_, phase);
    if (form_ == Form::kStored) {
      weight_.share->bind(memory);
    } else {
      make_present(weight_.twins[static_cast<size_t>(form_)].storage(), memory);
    }
  }
  ++users;
  is_bound_ = true;
}

Traffic::Hold::~Hold() {
  const std::scoped_lock lock(model_.traffic().mutex_);
  if (!is_bound_ || --weight_.users[static_cast<size_t>(form_)] > 0) return;
  if (form_ == Form::kStored) {
    weight_.share->rest();
  } else {
    make_absent(weight_.twins[static_cast<size_t>(form_)].storage(), absence_of_twin(weight_));
  }
}

void Traffic::begin_call(Phase phase) {
  const std::scoped_lock lock(mutex_);
  if (in_pass_) {
    close_gradients(true);
    abandon_call();
  }
  open_call_ = phase;
}

void Traffic::end_call() {
  const std::scoped_lock lock(mutex_);
  if (open_call_) finish({*open_call_});
}

void Traffic::abandon_call() {
  const std::scoped_lock lock(mutex_);
  open_call_.reset();
  if (parcels_) parcels_->end_phase();
}

void Traffic::join_pass() {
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
void Traffic::release_other_nodes() {
  const int task = torch::autograd::get_current_graph_task_id();
  const void* node = torch::autograd::get_current_node().get();
  node_holds_.remove_if(
      [&](const NodeHold& held) { return held.task >= task && held.node != node; });
}

void Traffic::hold_for_node(const ShardedModel::Use& use) {
  const std::scoped_lock lock(mutex_);
  release_other_nodes();
  node_holds_.emplace_back(use, torch::autograd::get_current_graph_task_id(),
                           torch::autograd::get_current_node().get());
}

void Traffic::open_gradient(ShardedModel& model, size_t index) {
  if (!is_in_backward()) return;
  const std::scoped_lock lock(mutex_);
  join_pass();
  release_other_nodes();
  model.weights[index].gradient.open();
}

void Traffic::take_gradient(ShardedModel& model, size_t index, const at::Tensor& handle) {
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
    take_turn({Phase::kBackward, false, {}, {waiting_.begin(), waiting_.end()}});
}

void Traffic::close_gradients(bool backward_threw) {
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

void Traffic::end_pass(Wish own) {
  const Unobserved plain;
  close_gradients(own.phase != Phase::kBackward);
  own.reduce = {waiting_.begin(), waiting_.end()};
  finish(std::move(own));
  in_pass_ = false;
  if (lane_) lane_->wait_for_all();
  for (const int64_t number : std::exchange(reduced_, {})) {
    if (const auto model = find_model(number))
      broadcast_tensors(*team_, "the broadcast of buffers", model->broadcast_buffers, 0);
  }
}

void Traffic::settle(uint64_t subject) {
  const std::scoped_lock lock(mutex_);
  end_call();
  end_pass({.phase = Phase::kStep, .subject = subject});
}

void Traffic::forget_weights() {
  const std::scoped_lock lock(mutex_);
  node_holds_.clear();
  if (parcels_) parcels_->clear();
}

}  // namespace torchrig::detail
