#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include <torch/optim/schedulers/lr_scheduler.h>

namespace torchrig {

/// Python's LambdaLR: each group's rate is its first one times `factor(steps so far)`.
class LambdaLR : public torch::optim::LRScheduler {
 public:
  LambdaLR(torch::optim::Optimizer& optimizer, std::function<double(int64_t)> factor);

 private:
  std::vector<double> get_lrs() override { return rates_at(int64_t{step_count_} + 1); }
  std::vector<double> rates_at(int64_t step) const;

  std::function<double(int64_t)> factor_;
  std::vector<double> base_;
};

/// A factor that rises linearly from 0 to 1, and then falls along a cosine to 0 at `total_steps`.
std::function<double(int64_t)> warmup_cosine(int64_t warmup_steps, int64_t total_steps);

}  // namespace torchrig
