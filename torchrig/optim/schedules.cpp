#include "torchrig/optim/schedules.h"

#include <cmath>
#include <numbers>

#include "torchrig/core/text.h"
#include "torchrig/optim/initial_rates.h"

namespace torchrig {

void keep_initial_lr(torch::optim::Optimizer& optimizer) {
  detail::InitialRates* initial = detail::initial_rates(optimizer);
  for (size_t g = 0; initial != nullptr && g < optimizer.param_groups().size(); ++g) {
    if (!initial->of_group(g))
      initial->of_group(g) = optimizer.param_groups()[g].options().get_lr();
  }
}

LambdaLR::LambdaLR(torch::optim::Optimizer& optimizer, std::function<double(int64_t)> factor,
                   uint32_t steps_done)
    : LRScheduler(optimizer),
      scheduled_(&optimizer),
      factor_(std::make_shared<std::function<double(int64_t)>>(std::move(factor))) {
  if (const auto group = detail::find_changed_rate(optimizer)) {
    detail::fail("LambdaLR cannot tell what to start from: group ", *group,
                 " has no initial_lr, and its rate of ", get_current_lrs()[*group],
                 " may be a scheduler's work. Call keep_initial_lr() when the optimizer has the "
                 "rates to start from. For Python's, that is before the first scheduler steps.");
  }
  step_count_ = steps_done;
  const std::vector<double> rates = rates_at(steps_done);
  for (size_t g = 0; g < rates.size(); ++g) optimizer.param_groups()[g].options().set_lr(rates[g]);
  if (detail::InitialRates* initial = detail::initial_rates(optimizer)) initial->schedule = factor_;
}

std::vector<double> LambdaLR::rates_at(int64_t step) {
  const auto& groups = scheduled_->param_groups();
  while (base_.size() < groups.size()) {
    double base = groups[base_.size()].options().get_lr();
    if (detail::InitialRates* initial = detail::initial_rates(*scheduled_)) {
      std::optional<double>& kept = initial->of_group(base_.size());
      kept = base = kept.value_or(base);
    }
    base_.push_back(base);
  }
  std::vector<double> rates = base_;
  const double factor = (*factor_)(step);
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
