#pragma once

#include <cstdint>
#include <functional>

#include "torchrig/comm/team.h"

// Note [Joining]
// In join(), the ranks that still have batches announce each of their collectives and steps, in a
// small collective that always has the same form. A rank that has finished waits in that one, and
// so learns what to take part in next. It adds zeros, and an empty batch to BatchNorm.
namespace torchrig::detail {

/// What a finished rank must take part in next.
struct Announcement {
  enum Kind : int64_t {
    kNothing,
    kGradients,
    kStep,
    kZeroGrad,
    kBatchNormForward,
    kBatchNormBackward,
    kDeviceBatchNormForward,
    kDeviceBatchNormBackward,
    kSum
  };
  Kind kind = kNothing;
  int64_t subject = 0;  ///< A replica's number, or a number of channels or of values.
  int first_active_rank = 0;
};

/// One call of join(). A team has at most one, which belongs to the thread that uses the team.
class Joining : Immovable {
 public:
  /// Without a team it only runs the loop. `reducer` identifies the one that announces its steps.
  /// Without one, a step is taken to follow each backward() that reduces.
  static void run(const std::shared_ptr<Team>& team, const void* reducer,
                  const std::function<void()>& loop, const std::function<void()>& step);

  /// Null outside join().
  static Joining* on(const Team& team);
  static Joining* for_reducer(const void* reducer);

  Joining(Team& team, const void* reducer);
  ~Joining();

  /// Returns what the active ranks said, and throws if they differ. Collective.
  Announcement announce(Announcement::Kind kind, int64_t subject = 0) const;

  void end_backward();
  /// Announces kStep or kZeroGrad, if this is the first use of the gradients since their reduction.
  void before_use(Announcement::Kind use);

  bool has_finished() const { return has_finished_; }

 private:
  void follow(const std::function<void()>& step);
  void follow_pass(const Announcement& pass, bool gradients_are_spent) const;

  Team& team_;
  const void* reducer_;
  bool step_is_due_ = false;
  bool has_finished_ = false;
};

/// In join(), tells the finished ranks what comes next. Returns the first active rank.
int announce(const Team& team, Announcement::Kind kind, int64_t subject = 0);

/// A differentiable sum of real tensors over the ranks, which finished ranks can follow, in forward
/// and in every backward pass.
at::Tensor announced_sum(Team& team, const at::Tensor& tensor);

}  // namespace torchrig::detail
