#pragma once

#include <mutex>
#include <unordered_map>

#include "torchrig/core/tensors.h"
#include "torchrig/parallel/reducer.h"
#include "torchrig/parallel/registry.h"

namespace torchrig::detail {

/// Takes the reduction over from the replicas. Each rank owns one shard of every parameter: it
/// reduces that shard, steps it, keeps its state, and sends out the result.
///
/// The gradients are in one of two forms. As terms, their mean over the ranks is the gradient. Once
/// reduced, this rank's shard of each has that mean and the rest is scratch. Before anything adds
/// to reduced gradients they become terms again, so whatever follows a reduction ends as it would
/// unsharded. That happens in a hook, on autograd's thread, and never while the optimizer runs.
class ZeroReducer : public Reducer, public std::enable_shared_from_this<ZeroReducer> {
 public:
  ZeroReducer(Stepper& stepper, std::shared_ptr<Team> team)
      : Reducer(stepper), team_(std::move(team)) {}

  void claim(std::vector<at::Tensor> parameters) override;
  void before_clearing() override;
  Gradients gradients(bool with_norms) override;
  at::Tensor whole_norm(const at::Tensor& own, double norm_type) override;
  /// Leaves it to step(), which has each chunk in cache anyway.
  void scale(const Gradients& gradients, const at::Tensor& factor) override;
  /// Gradients that are still terms are reduced and stepped chunk by chunk.
  void step() override;
  at::Tensor kept_state(const at::Tensor& whole) const override;
  at::Tensor whole_state(const at::Tensor& parameter, const at::Tensor& kept) const override;
  Range kept_range(int64_t numel) const override {
    return shard_of(numel, team_->rank(), team_->size());
  }
  bool is_sharded() const override { return true; }

 private:
  /// A parameter's gradient as the reduction, or the step after it, left it.
  struct Reduced {
    TensorIdentity gradient;
    int64_t version;
  };

  std::shared_ptr<Team> team() const override { return team_; }
  bool needs_reduction();
  bool are_still_reduced();
  void note_reduced(bool stepped);
  void back_to_terms();
  void forget_reduction();

  std::vector<at::Tensor> active_gradients() const;
  Reduction reduction() const;
  at::Tensor own_view(const at::Tensor& dense) const;
  at::Tensor gather_into(const at::Tensor& whole, const at::Tensor& kept) const;
  void run(int stage, at::TensorList tensors,
           const std::function<void(Transport&, Waiter&)>& body) const;

  std::shared_ptr<Team> team_;
  std::unique_ptr<Claim> claim_;
  /// A meta tensor for each parameter, with the layout in which its state was cut.
  std::unordered_map<const void*, at::Tensor> layouts_;
  /// The parameters that have a gradient on any rank.
  std::vector<size_t> active_;
  /// One for each parameter, or empty while the gradients are terms.
  std::vector<Reduced> reduced_;
  bool has_stepped_ = false;
  /// What the reduced gradients have yet to be multiplied by, if defined. It is finite.
  at::Tensor factor_;
  /// For hooks on several of autograd's threads.
  std::mutex hook_mutex_;
};

}  // namespace torchrig::detail
