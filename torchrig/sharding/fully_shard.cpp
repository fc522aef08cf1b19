#include "torchrig/sharding/fully_shard.h"

#include "torchrig/comm/current.h"
#include "torchrig/core/backward.h"
#include "torchrig/module/move.h"
#include "torchrig/sharding/cutting.h"
#include "torchrig/sharding/gathering.h"

namespace torchrig::detail {

// Without `holders`, this rank is alone.
struct Sharding::State {
  FullyShardOptions options;
  at::Device device;
  std::shared_ptr<ShareHolders> holders = nullptr;
  std::unique_ptr<Construction> construction = nullptr;
  std::unique_ptr<InterceptScope> following = nullptr;
};

Sharding::Sharding(const FullyShardOptions& options, const std::optional<Communicator>& ranks)
    : state_(std::make_unique<State>(State{options, options.device.value_or(current_device())})) {
  State& s = *state_;
  if (s.device.type() == current_device().type() && !s.device.has_index())
    s.device = current_device();
  auto team = ranks ? ranks->detail_team() : team_or_world({}, "fully_shard");
  if (!team || (options.replicate && team->parent() ? team->parent() : team)->size() == 1) return;
  s.holders = std::make_shared<ShareHolders>(std::move(team), options.replicate);
  s.construction = std::make_unique<Construction>(*s.holders, options.block_bytes);
}

Sharding::~Sharding() = default;

void Sharding::follow_construction() {
  if (state_->holders) state_->following = std::make_unique<InterceptScope>(*state_->construction);
}

std::shared_ptr<ShardedModel> Sharding::finish(const ModuleView& module) {
  State& s = *state_;
  s.following.reset();
  if (s.holders) return cut_module(module, s.holders, s.options, s.device, *s.construction);
  const ModuleTree tree(module);
  for (const ModuleTree::Slot* slot : tree.handles()) {
    if (slot->tensor.is_meta()) move_slot(tree, *slot, s.device);
  }
  const auto is_elsewhere = [&](const auto& slot) { return slot.tensor.device() != s.device; };
  if (std::ranges::any_of(tree.slots, is_elsewhere)) move_to(module, s.device);
  return nullptr;
}

// Weights are held before BatchNorm is taken over. See Note [Order of interceptors].
struct ShardedScope::Scopes {
  ShardedModel* model = nullptr;
  GatheringScope gathering;
  std::optional<BatchNormScope> batch_norm;
  int exceptions = std::uncaught_exceptions();
};

ShardedScope::ShardedScope(ShardedModel* model) {
  if (model == nullptr) return;
  model->check_weights();
  scopes_ = std::make_unique<Scopes>();
  scopes_->model = model;
  if (model->batch_norm && !c10::InferenceMode::is_enabled())
    scopes_->batch_norm.emplace(*model->batch_norm, at::GradMode::is_enabled());
}

void ShardedScope::count_as_call() const {
  const auto is_gathered = [](const ShardedWeight& weight) { return weight.share->is_gathered(); };
  if (scopes_ && !is_in_backward() && std::ranges::none_of(scopes_->model->weights, is_gathered))
    GatheringScope::current()->begin_using(scopes_->model->shared_from_this());
}

// NOLINTNEXTLINE(bugprone-unsafe-to-allow-exceptions): never while another is passing.
ShardedScope::~ShardedScope() noexcept(false) {
  if (scopes_ && std::uncaught_exceptions() == scopes_->exceptions) scopes_->gathering.finish();
}

}  // namespace torchrig::detail
