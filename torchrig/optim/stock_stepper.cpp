#include "torchrig/optim/stock_stepper.h"

#include "torchrig/optim/optimizer_state.h"

namespace torchrig::detail {

void StockStepper::step_whole() {
  if (fused_) {
    fused_->step();
    return;
  }
  complete_adagrad_state(optimizer_);
  optimizer_.step();
}

void StockStepper::step_shards(const std::vector<Shard>& shards,
                               const std::function<void(const ChunkVisitor&)>& exchange) {
  std::vector<StepItem> items;
  items.reserve(shards.size());
  const auto& groups = optimizer_.param_groups();
  size_t group = 0;
  size_t group_start = 0;
  for (const Shard& shard : shards) {
    while (shard.index >= group_start + groups[group].params().size())
      group_start += groups[group++].params().size();
    items.push_back({.values = shard.values, .gradient = shard.gradient, .group = group});
    fused_->advance(groups[group].params()[shard.index - group_start], items.back());
  }
  exchange([&](const std::vector<Chunk>& chunks) {
    std::vector<StepItem> parts;
    for (const auto& [index, range] : chunks) {
      StepItem& part = parts.emplace_back(items[index]);
      if (range.size() == part.values.numel()) continue;
      for (at::Tensor* tensor :
           {&part.values, &part.gradient, part.state.data(), &part.state[1], &part.state[2]}) {
        if (tensor->defined()) *tensor = tensor->narrow(0, range.begin, range.size());
      }
    }
    fused_->apply(parts);
  });
}

void StockStepper::change_state(const at::Tensor& parameter, const StateChange& change) {
  change_state_tensors(optimizer_, parameter, change);
}

}  // namespace torchrig::detail
