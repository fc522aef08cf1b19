#pragma once

#include <array>
#include <memory>
#include <vector>

#include <torch/optim/optimizer.h>

namespace torchrig::detail {

/// One parameter's step, or a part of it. All its tensors have one shape and one dense layout.
struct StepItem {
  at::Tensor values;
  at::Tensor gradient;
  std::array<at::Tensor, 3> state = {};
  int64_t step = 0;  ///< Counted from 1. For SGD only 1 and "later" differ.
  size_t group = 0;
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
  virtual void advance(const at::Tensor& parameter, StepItem& item) const = 0;

  void apply(const std::vector<StepItem>& items) const;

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
  };
  virtual void run(const Batch& batch) const = 0;

 private:
  torch::optim::Optimizer& optimizer_;
};

/// Adagrad makes its state in its constructor only. This makes it for groups added since.
void complete_adagrad_state(torch::optim::Optimizer& optimizer);

}  // namespace torchrig::detail
