#pragma once

#include <cstdint>
#include <functional>

#include "torchrig/core/scope.h"

namespace torchrig::detail {

class Job;

/// What a finished rank must take part in next.
struct Announcement {
  enum Kind : int64_t {
    kNothing,
    kGradients,
    kStep,
    kZeroGrad,
    kBatchNormForward,
    kBatchNormBackward
  };
  Kind kind = kNothing;
  int64_t subject = 0;  ///< A replica's number, or a number of channels.
  int first_active_rank = 0;
};

/// One call of join(), which is the job's `joining` while it lives. The active ranks announce each
/// of their collectives and steps, so that the finished ones can follow.
class Joining : Immovable {
 public:
  /// `optimizer` identifies the one that announces its steps. Without one, a step is taken to
  /// follow each backward() that reduces.
  static void run(const void* optimizer, const std::function<void()>& loop,
                  const std::function<void()>& step);

  Joining(Job& job, const void* optimizer);
  ~Joining();

  /// Returns what the active ranks said, and throws if they differ. Collective.
  Announcement announce(Announcement::Kind kind, int64_t subject = 0) const;

  void end_backward();
  /// Announces kStep or kZeroGrad, if this is the join's optimizer and its first use of the
  /// gradients since they were reduced.
  void before_use(const void* optimizer, Announcement::Kind use);

  bool has_finished() const { return has_finished_; }

 private:
  void follow(const std::function<void()>& step);
  Job& job_;
  const void* optimizer_;
  bool step_is_due_ = false;
  bool has_finished_ = false;
};

}  // namespace torchrig::detail
