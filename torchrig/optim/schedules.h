#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include <torch/optim/schedulers/lr_scheduler.h>

#pragma GCC visibility push(default)
namespace torchrig {

/// Python's LambdaLR: each group's rate is its initial one times `factor(steps so far)`. That is
/// the `initial_lr` of an earlier LambdaLR, of keep_initial_lr() or of a loaded state, and
/// otherwise the rate that the group has when the schedule first sees it. It throws where that rate
/// has been changed. Groups may be added at any time.
class LambdaLR : public torch::optim::LRScheduler {
 public:
  /// `steps_done` goes on with a run whose optimizer was loaded. Checkpoints does not need it.
  LambdaLR(torch::optim::Optimizer& optimizer, std::function<double(int64_t)> factor,
           uint32_t steps_done = 0);

 private:
  std::vector<double> get_lrs() override { return rates_at(int64_t{step_count_} + 1); }
  std::vector<double> rates_at(int64_t step);

  torch::optim::Optimizer* scheduled_;
  std::shared_ptr<std::function<double(int64_t)>> factor_;
  std::vector<double> base_;
};

/// Records each group's present rate as its `initial_lr`, unless it has one. Python's schedulers
/// all do so, and LibTorch's do not: call this before one of those, if a LambdaLR is to follow it.
void keep_initial_lr(torch::optim::Optimizer& optimizer);

/// A factor that rises linearly from 0 to 1, and then falls along a cosine to 0 at `total_steps`.
std::function<double(int64_t)> warmup_cosine(int64_t warmup_steps, int64_t total_steps);

}  // namespace torchrig
#pragma GCC visibility pop
