#pragma once

#include <memory>
#include <optional>
#include <vector>

#include <torch/optim/optimizer.h>

namespace torchrig::detail {

/// What Python keeps as each group's `initial_lr`: the rate that schedules start from.
struct InitialRates {
  virtual ~InitialRates() = default;

  /// Makes room for groups that were added since.
  std::optional<double>& of_group(size_t group);

  std::vector<std::optional<double>> rates;
  /// Alive while a LambdaLR drives the optimizer.
  std::weak_ptr<void> schedule;
};

/// LibTorch has no field for them. They must end with the optimizer, so they live in a subclass of
/// its default options. Null for options of a class that is not LibTorch's, which cannot be
/// extended.
InitialRates* initial_rates(torch::optim::Optimizer& optimizer);
/// The same if it has been asked for before, and otherwise null.
InitialRates* recorded_initial_rates(torch::optim::Optimizer& optimizer);

/// Under a LambdaLR, gives the group that was just added its place on the schedule.
void schedule_last_group(torch::optim::Optimizer& optimizer);

}  // namespace torchrig::detail
