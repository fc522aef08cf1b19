#include "torchrig/optim/schedules.h"

#include <cmath>
#include <numbers>

#include "torchrig/core/text.h"

namespace torchrig {

LambdaLR::LambdaLR(torch::optim::Optimizer& optimizer, std::function<double(int64_t)> factor)
    : LRScheduler(optimizer), factor_(std::move(factor)), base_(get_current_lrs()) {
  const std::vector<double> rates = rates_at(0);
  for (size_t g = 0; g < rates.size(); ++g) optimizer.param_groups()[g].options().set_lr(rates[g]);
}

std::vector<double> LambdaLR::rates_at(int64_t step) const {
  std::vector<double> rates = base_;
  const double factor = factor_(step);
  for (double& rate : rates) rate *= factor;
  return rates;
}

std::function<double(int64_t)> warmup_cosine(int64_t warmup_steps, int64_t total_steps) {
  if (warmup_steps < 0 || total_steps < warmup_steps) {
    detail::fail("warmup_cosine needs 0 <= warmup_steps <= total_steps, but got ", warmup_steps,
                 " and ", total_steps, '.');
  }
  return [warmup = static_cast<double>(warmup_steps),
          total = static_cast<double>(total_steps)](int64_t count) {
    const auto step = static_cast<double>(count);
    if (step < warmup) return step / warmup;
    return (1 + std::cos(std::numbers::pi *
                         std::min(1.0, (step - warmup) / std::max(1.0, total - warmup)))) /
           2;
  };
}

}  // namespace torchrig
