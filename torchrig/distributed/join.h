#pragma once

#include <cstdint>
#include <utility>

#include "torchrig/core/scope.h"

namespace torchrig::detail {

class Job;

/// What a finished rank must take part in next.
struct Announcement {
  enum Kind : int64_t { kNothing, kGradients, kStep, kBatchNormForward, kBatchNormBackward };
  Kind kind = kNothing;
  int64_t subject = 0;  ///< A replica's number, or a number of channels.
  int first_active_rank = 0;
};

/// One call of join(), which is the job's `joining` while it lives. The active ranks announce each
/// of their collectives and steps, so that the finished ones can follow.
class Joining : Immovable {
 public:
  explicit Joining(Job& job);
  ~Joining();

  /// Returns what the active ranks said. Collective.
  Announcement announce(Announcement::Kind kind, int64_t subject = 0) const;

  /// A stock optimizer is taken to step after each backward() that reduces. An Optimizer says when
  /// it does, so that any number of them can lead up to a step.
  void end_backward();
  void use_wrapper() { wrapper_in_use_ = true; }
  /// Does nothing unless gradients were reduced since the last call.
  void announce_step();

  /// Ends this rank's own part. Returns whether that was between a reduction and its step.
  bool end_loop() { return std::exchange(step_is_due_, false); }

 private:
  Job& job_;
  bool wrapper_in_use_ = false;
  bool step_is_due_ = false;
};

}  // namespace torchrig::detail
