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
  /// The rates that the first groups had when a wrapper saw them, before any training.
  std::vector<double> untrained;
  /// Alive while a LambdaLR drives the optimizer.
  std::weak_ptr<void> schedule;
};

/// LibTorch has no field for them. They must end with the optimizer, so they live in a subclass of
/// its default options. Null for options of a class that is not LibTorch's, which cannot be
/// extended.
InitialRates* initial_rates(torch::optim::Optimizer& optimizer);
/// The same if it has been asked for before, and otherwise null.
InitialRates* recorded_initial_rates(torch::optim::Optimizer& optimizer);

/// Notes the rates of the groups that have none noted, unless they may have been changed already.
void note_untrained_rates(torch::optim::Optimizer& optimizer);

/// A group without an initial rate whose rate may be the work of one of LibTorch's schedulers,
/// which leave no trace.
std::optional<size_t> find_changed_rate(torch::optim::Optimizer& optimizer);

/// Under a LambdaLR, gives the group that was just added its place on the schedule.
void schedule_last_group(torch::optim::Optimizer& optimizer);

}  // namespace torchrig::detail
