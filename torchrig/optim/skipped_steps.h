#pragma once

#include <deque>
#include <functional>
#include <unordered_set>

#include "torchrig/core/streams.h"

namespace torchrig::detail {

/// Which of an optimizer's steps an overflow made it skip. The optimizer's thread uses it.
///
/// Note [Steps in doubt]
/// On a device the kernels skip by themselves, and the host learns of it some steps later. The
/// stock optimizers count each parameter's steps on the host. So such a step is counted at once,
/// and uncounted if the news is bad. Until then the kernels are given the count less the flags of
/// the steps in doubt, so that no result depends on when the news comes.
class SkippedSteps {
 public:
  /// Bit i stands for the i-th oldest step in doubt. It holds until the next open() or settle().
  using Doubts = uint64_t;

  /// `uncount` takes a step off the count of the parameter with that key in the optimizer's state.
  explicit SkippedSteps(std::function<void(void*)> uncount) : uncount_(std::move(uncount)) {}

  /// Adds a step whose outcome is known, after a settle() that waits.
  void add(bool skipped);
  /// Adds a step that is skipped if `flag`, a float32 scalar on a device, is 1.
  void open(const at::Tensor& flag);

  /// Of the step that was opened last.
  const at::Tensor& flag() const { return in_doubt_.back().flag; }
  /// Notes that it counts for this parameter, and returns the earlier ones in doubt that do too.
  Doubts count(const at::Tensor& parameter);
  /// Takes the skipped ones of those off a count on the device, in place.
  void correct(const at::Tensor& count, Doubts doubts) const;

  /// Takes the news that has come, or waits for all of it.
  void settle(bool wait);

  /// These two know only of settled steps.
  int64_t in_a_row() const { return in_a_row_; }
  int64_t most_in_a_row() const { return most_in_a_row_; }

 private:
  struct Step {
    at::Tensor flag;
    LateCopy on_host;
    std::unordered_set<void*> counted = {};
  };
  void settle_oldest();

  std::function<void(void*)> uncount_;
  std::deque<Step> in_doubt_;
  int64_t in_a_row_ = 0;
  int64_t most_in_a_row_ = 0;
};

}  // namespace torchrig::detail
