#pragma once

#include "torchrig/optim/fused_step.h"
#include "torchrig/optim/master_weights.h"
#include "torchrig/parallel/reducer.h"

namespace torchrig::detail {

/// Steps a torch::optim::Optimizer for a Reducer: with a fused kernel where there is one, and
/// otherwise by its own step(), which cannot take shards. The optimizer's thread calls it.
class StockStepper : public Stepper {
 public:
  StockStepper(torch::optim::Optimizer& optimizer, bool may_fuse, bool keeps_masters)
      : optimizer_(optimizer),
        fused_(may_fuse ? FusedStep::for_optimizer(optimizer) : nullptr),
        masters_(keeps_masters ? std::make_unique<MasterWeights>() : nullptr) {}

  bool is_fused() const { return fused_ != nullptr; }
  /// Null unless is_fused().
  FusedStep* fused() const { return fused_.get(); }
  /// Null unless it keeps them.
  MasterWeights* masters() const { return masters_.get(); }
  /// That of the parameter's state.
  at::ScalarType state_dtype(const at::Tensor& parameter) const {
    return has_master(parameter) ? at::kFloat : parameter.scalar_type();
  }

  void step_whole() override;
  bool can_shard(const at::Tensor& parameter) const override {
    return fused_ && FusedStep::supports(parameter);
  }
  void step_shards(const std::vector<Shard>& shards,
                   const std::function<void(const ChunkVisitor&)>& exchange) override;
  void change_state(const at::Tensor& parameter, const StateChange& change) override;

 private:
  bool has_master(const at::Tensor& parameter) const {
    return masters_ && MasterWeights::is_narrow(parameter);
  }

  torch::optim::Optimizer& optimizer_;
  std::unique_ptr<FusedStep> fused_;
  std::unique_ptr<MasterWeights> masters_;
};

}  // namespace torchrig::detail
