#pragma once

#include <array>
#include <memory>
#include <vector>

#include <torch/optim/optimizer.h>

#include "torchrig/optim/skipped_steps.h"

namespace torchrig::detail {

/// One parameter's step, or a part of it. All its tensors have one shape and one dense layout.
struct StepItem {
  at::Tensor values;
  at::Tensor gradient;
  std::array<at::Tensor, 3> state = {};
  int64_t step = 0;  ///< Counted from 1. For SGD only 1 and "later" differ.
  size_t group = 0;
  SkippedSteps::Doubts doubts = 0;  ///< The steps within `step` that may have been skipped.
};

/// Steps a stock optimizer with ATen's fused kernel. Options and state stay in that optimizer.
class FusedStep {
 public:
  /// Null unless the optimizer is exactly SGD, Adam, AdamW or Adagrad: a subclass has its own step.
  static std::unique_ptr<FusedStep> for_optimizer(torch::optim::Optimizer& optimizer);
  static bool supports(const at::Tensor& parameter);

  virtual ~FusedStep() = default;

  /// Counts a step for `parameter`, and fills in the item's state, which it makes or brings into
  /// the layout of the item's values.
  void advance(const at::Tensor& parameter, StepItem& item) const;

  void apply(const std::vector<StepItem>& items) const;

  /// Whether the kernels can skip the whole of the next step, by a flag on that device.
  bool can_skip_on(at::Device device) const;
  /// Until it is called with null, steps are the one that `steps` opened last, and obey its flag.
  /// See Note [Steps in doubt].
  void skip_by(SkippedSteps* steps) { open_ = steps; }
  /// Takes a step off the count of the parameter with that key in the state.
  virtual void uncount(void* /*key*/) const {}

  /// Steps all that has a gradient. What the kernels cannot take goes to the stock step.
  void step() const;

 protected:
  explicit FusedStep(torch::optim::Optimizer& optimizer) : optimizer_(optimizer) {}
  torch::optim::Optimizer& optimizer() const { return optimizer_; }
  struct Batch {
    size_t group = 0;
    bool is_first_step = false;
    std::vector<at::Tensor> values = {};
    std::vector<at::Tensor> gradients = {};
    std::array<std::vector<at::Tensor>, 3> state = {};
    std::vector<at::Tensor> steps = {};
    std::optional<at::Tensor> skip = {};
  };
  virtual void advance_state(const at::Tensor& parameter, StepItem& item) const = 0;
  /// Whether advance_state() and then uncount() leave the parameter's next step as it would have
  /// been.
  virtual bool can_undo(const at::Tensor& /*parameter*/, size_t /*group*/) const { return true; }
  virtual void run(const Batch& batch) const = 0;

 private:
  torch::optim::Optimizer& optimizer_;
  SkippedSteps* open_ = nullptr;
};

/// Adagrad makes its state in its constructor only. This makes it for groups added since.
void complete_adagrad_state(torch::optim::Optimizer& optimizer);

}  // namespace torchrig::detail
