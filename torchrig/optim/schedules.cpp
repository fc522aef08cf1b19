#include "torchrig/optim/schedules.h"

#include <cmath>
#include <numbers>

#include <torch/optim/adagrad.h>
#include <torch/optim/sgd.h>

#include "torchrig/core/text.h"
#include "torchrig/core/warnings.h"
#include "torchrig/optim/initial_rates.h"

namespace torchrig {
namespace {

// Whether the rates may be the work of one of LibTorch's schedulers, which leave no trace.
bool may_be_decayed(torch::optim::Optimizer& optimizer) {
  detail::InitialRates* initial = detail::initial_rates(optimizer);
  if (initial == nullptr || initial->of_group(0)) return false;
  // Adagrad has state from the start. SGD may never have any, but a lone group had the default
  // rate.
  bool has_trained = optimizer.state().empty()
                         ? dynamic_cast<torch::optim::SGD*>(&optimizer) != nullptr &&
                               optimizer.param_groups().size() == 1
                         : dynamic_cast<torch::optim::Adagrad*>(&optimizer) == nullptr;
  for (const auto& group : optimizer.param_groups()) {
    if (group.options().get_lr() == optimizer.defaults().get_lr()) return false;
    for (const at::Tensor& p : group.params()) has_trained = has_trained || p.grad().defined();
  }
  return has_trained;
}

}  // namespace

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
  if (may_be_decayed(optimizer)) {
    rank_zero_warn(detail::concat(
        "LambdaLR starts from the present learning rate, ", get_current_lrs()[0],
        ", which is not the optimizer's default, since it has no initial_lr. Call "
        "keep_initial_lr() when it "
        "has the rate to start from: before any scheduler of LibTorch's changes that."));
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
