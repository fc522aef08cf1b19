#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <memory>

#include "torchrig/module/module_view.h"

namespace torchrig::detail {
struct Pool;
}  // namespace torchrig::detail

#pragma GCC visibility push(default)
namespace torchrig {

struct TrainingOptions {
  int64_t steps = std::numeric_limits<int64_t>::max();
  /// What a step needs for activations and gradients. While it runs, that much of the arena holds
  /// no model. On the CPU it is given back to the system, and on a GPU those tensors are moved
  /// into it. A request that needs it unwinds the step.
  int64_t workspace_bytes = 0;
};

/// Training that gives way to a pool's requests: it stands still at its next operator, in forward
/// or backward, until there are none, but for one operator every two seconds. Its weights end
/// bit-identical to an undisturbed run's.
///
/// `step(i)` clears the gradients, runs forward and backward, and steps the optimizer. Until its
/// first backward() has returned it may be unwound by an exception and called again with the same
/// `i`, so up to there it may change nothing but the module's buffers and gradients. It draws from
/// copies of the generators as they were at the start.
class TrainingTask {
 public:
  /// `loan` is kept until the last step has ended.
  TrainingTask(std::shared_ptr<detail::Pool> pool, const ModuleView& module,
               std::function<void(int64_t)> step, const TrainingOptions& options,
               std::shared_ptr<void> loan = {});
  TrainingTask(TrainingTask&& other) noexcept;
  TrainingTask& operator=(TrainingTask&& other) noexcept;
  /// Stops, and warns of an exception that nobody was given.
  ~TrainingTask();

  /// Waits for the last step, or ends after this one. Both throw what a step threw. In debug mode
  /// the steps run inside wait().
  void wait();
  void stop();

  int64_t steps_done() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace torchrig
#pragma GCC visibility pop
