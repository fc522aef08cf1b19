#include "torchrig/pool/model_pool.h"

#include <ATen/ATen.h>

#include "torchrig/exported/exported.h"
#include "torchrig/module/evaluation.h"
#include "torchrig/pool/comparison.h"
#include "torchrig/pool/pool_entry.h"

namespace torchrig {
namespace {

PoolOptions with_device_index(PoolOptions options) {
  if (options.workers < 0 || options.workers > 1024)
    detail::fail("PoolOptions::workers must be from 0 to 1024.");
  try {
    options.device = at::empty({0}, options.device).device();
  } catch (const c10::Error& error) {
    detail::fail("PoolOptions::device is ", options.device,
                 ", which is not available: ", detail::reason(error));
  }
  return options;
}

// An exported program states the order of its weights, so no call has to learn it. Its times are
// not known: the groups are those that suit a model whose compute just keeps up with its copies.
bool follow_stated_order(const ModuleView& module, detail::Weights& weights) {
  constexpr double kBytesPerSecond = 10e9;
  constexpr double kSecondsPerGroup = 50e-6;
  const auto* exported = dynamic_cast<const ExportedImpl*>(module.native());
  if (exported == nullptr) return false;
  std::unordered_map<std::string, detail::Region*> by_name;
  for (const auto& slot : weights.tree().slots)
    by_name.emplace(slot.name, weights.find(slot.tensor));
  std::vector<detail::Region*> order;
  std::vector<detail::StageCost> stages;
  for (const std::string& name : detail::weight_order_of(*exported)) {
    if (by_name[name] == nullptr) continue;
    order.push_back(by_name[name]);
    const double seconds = static_cast<double>(order.back()->bytes) / kBytesPerSecond;
    stages.push_back({seconds, seconds});
  }
  weights.arrange(std::move(order), detail::best_group_starts(stages, kSecondsPerGroup));
  return true;
}

}  // namespace

ModelPool::ModelPool(const PoolOptions& options) : ModelPool(options, {}) {}

ModelPool::ModelPool(const PoolOptions& options, const detail::PoolHooks& hooks)
    : pool_(std::make_shared<detail::Pool>(with_device_index(options), hooks)),
      executor_(std::make_shared<detail::Executor>(options.workers)) {}

ModelPool::~ModelPool() = default;

std::shared_ptr<detail::PoolEntry> ModelPool::add_entry(const ModuleView& module,
                                                        std::shared_ptr<void> owner,
                                                        const std::filesystem::path& path,
                                                        const ModelOptions& options) {
  std::string name = !options.name.empty() ? options.name
                     : path.empty()        ? module.type_name()
                                           : path.filename().string();
  auto weights = std::make_unique<detail::Weights>(
      detail::ModuleTree(module), path, options.load, options.keep_in_host_memory,
      pool_->options.device, pool_->arena.capacity(), name);
  for (const auto& node : weights->tree().nodes) detail::set_training(node.module, false);
  detail::renew_allocations(*weights, *pool_);
  if (options.plan) weights->follow(*options.plan);
  const bool has_plan = options.plan || follow_stated_order(module, *weights);

  auto entry = std::make_shared<detail::PoolEntry>();
  entry->pool = pool_;
  entry->executor = executor_;
  entry->module = std::move(owner);
  entry->model.name = std::move(name);
  entry->model.pipelined = options.pipelined;
  entry->model.concurrent = options.concurrent;
  entry->model.has_plan = has_plan;
  entry->model.weights = std::move(weights);
  pool_->residency.add(entry->model);
  return entry;
}

TrainingTask ModelPool::train(const ModuleView& module, std::function<void(int64_t)> step,
                              const TrainingOptions& options) {
  return {pool_, module, std::move(step), options};
}

TrainingTask ModelPool::train(const detail::HandleCore& model, std::function<void(int64_t)> step,
                              const TrainingOptions& options) {
  require_own(model);
  if (is_variant(model))
    detail::fail(
        "A variant cannot be trained. Give its base's program the adapter with load_lora(), "
        "and add that module to the pool.");
  const std::shared_ptr<detail::PoolEntry> entry = entry_of(model);
  return {pool_, entry->model.weights->tree().nodes[0].module, std::move(step), options,
          detail::lend(entry)};
}

void ModelPool::require_own(const detail::HandleCore& model) const {
  if (entry_of(model)->pool != pool_)
    detail::fail(detail::quote(entry_of(model)->model.name), " is in another pool. Use that one.");
}

PoolStats ModelPool::stats() const {
  const std::scoped_lock lock(pool_->mutex);
  PoolStats stats = pool_->stats;
  stats.bytes_in_use = pool_->arena.capacity() - pool_->arena.free_bytes();
  return stats;
}

}  // namespace torchrig
