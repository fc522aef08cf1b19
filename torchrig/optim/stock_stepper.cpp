#include "torchrig/optim/stock_stepper.h"

#include "torchrig/optim/optimizer_state.h"

namespace torchrig::detail {

void StockStepper::step_whole() {
  const auto step = [&] {
    if (fused_) return fused_->step();
    complete_adagrad_state(optimizer_);
    optimizer_.step();
  };
  masters_ ? masters_->step_in_place_of_parameters(optimizer_, step) : step();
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
    const at::Tensor& parameter = groups[group].params()[shard.index - group_start];
    items.push_back({.values = has_master(parameter)
                                   ? masters_->laid_out_like(parameter, shard.values)
                                   : shard.values,
                     .gradient = shard.gradient,
                     .group = group});
    fused_->advance(parameter, items.back());
  }
  exchange([&](const std::vector<Chunk>& chunks) {
    std::vector<StepItem> parts;
    std::vector<std::pair<at::Tensor, at::Tensor>> to_round;
    for (const auto& [index, range] : chunks) {
      StepItem& part = parts.emplace_back(items[index]);
      for (at::Tensor* tensor :
           {&part.values, &part.gradient, part.state.data(), &part.state[1], &part.state[2]}) {
        if (tensor->defined() && range.size() != tensor->numel())
          *tensor = tensor->narrow(0, range.begin, range.size());
      }
      if (items[index].values.is_same(shards[index].values)) continue;
      const at::Tensor narrow = shards[index].values.narrow(0, range.begin, range.size());
      MasterWeights::follow(part.values, narrow);
      part.gradient = part.gradient.to(at::kFloat);
      to_round.emplace_back(narrow, part.values);
    }
    fused_->apply(parts);
    for (const auto& [narrow, master] : to_round) narrow.copy_(master);
  });
}

void StockStepper::change_state(const at::Tensor& parameter, const StateChange& change) {
  change_state_tensors(optimizer_, parameter, change);
  if (const at::Tensor master = masters_ ? masters_->find(parameter) : at::Tensor();
      master.defined())
    masters_->set(parameter, change(master));
}

}  // namespace torchrig::detail
