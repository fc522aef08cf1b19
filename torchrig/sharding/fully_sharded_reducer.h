#pragma once

#include "torchrig/parallel/reducer.h"
#include "torchrig/sharding/sharded_model.h"

namespace torchrig::detail {

/// For fully sharded parameters, whose gradients backward has left in shares. For the length of a
/// step each parameter becomes its flat share, so any optimizer that treats elements apart steps
/// it, and makes state of that size.
class FullyShardedReducer : public Reducer {
 public:
  using Reducer::Reducer;

  void claim(std::vector<at::Tensor> parameters) override;
  bool clear(const at::Tensor& parameter, bool set_to_none) override;
  Gradients gradients(bool with_norms) override;
  at::Tensor whole_norm(const at::Tensor& own, double norm_type) override;
  void scale(const Gradients& gradients, const at::Tensor& factor) override;
  void step() override;
  at::Tensor kept_state(const at::Tensor& whole) const override;
  at::Tensor whole_state(const at::Tensor& parameter, const at::Tensor& kept) const override;
  Range kept_range(int64_t numel) const override { return holders_->own_range(numel); }
  bool is_sharded() const override { return true; }

 private:
  struct Member {
    ShardedModel::Use use;
    /// Whether no earlier parameter is a name for the same weight.
    bool is_first;

    at::Tensor gradient() const { return is_first ? use.weight().gradient.values() : at::Tensor(); }
  };

  enum class Stage : uint8_t { kReading, kBeforeStep, kAfterStep };

  void settle(Stage stage);
  std::shared_ptr<Team> team() const override { return holders_->all(); }
  void step_shares();

  std::shared_ptr<ShareHolders> holders_;
  /// One for each parameter.
  std::vector<Member> members_;
  /// Theirs, by number.
  std::map<int64_t, std::shared_ptr<ShardedModel>> models_;
  /// The same on all ranks.
  size_t identity_ = 0;
};

}  // namespace torchrig::detail
