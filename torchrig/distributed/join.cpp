#include "torchrig/distributed/join.h"

#include <ATen/ATen.h>

#include "torchrig/core/text.h"
#include "torchrig/distributed/replica.h"
#include "torchrig/distributed/sync_batch_norm.h"

namespace torchrig::detail {

void Joining::run(const void* optimizer, const std::function<void()>& loop,
                  const std::function<void()>& step) {
  const auto job = Job::for_call("join");
  if (!job) {
    loop();
    return;
  }
  Joining joining(*job, optimizer);
  loop();
  joining.follow(step);
}

Joining::Joining(Job& job, const void* optimizer) : job_(job), optimizer_(optimizer) {
  if (job.joining != nullptr) fail("join() cannot be nested. One call serves all wrapped models.");
  job.joining = this;
}

Joining::~Joining() {
  job_.joining = nullptr;
}

Announcement Joining::announce(Announcement::Kind kind, int64_t subject) const {
  // One maximum gives the highest and the lowest kind of the active ranks, and the first of them.
  const bool is_active = kind != Announcement::kNothing;
  std::array<int64_t, 4> words{kind, is_active ? -kind : INT64_MIN, subject,
                               is_active ? job_.size() - job_.rank() : 0};
  job_.all_reduce(kJoinCall, at::from_blob(words.data(), {4}, at::kLong), Reduce::Max,
                  /*check=*/true);
  const auto [highest, negated_lowest, agreed_subject, from_last] = words;
  if (highest != Announcement::kNothing && highest != -negated_lowest) {
    fail(
        "In join(), the ranks that still have batches are doing different things, as when one "
        "steps "
        "while another accumulates. They must step after the same passes: leave an unfinished step "
        "as it is, and the rank will complete it with the others.");
  }
  return {static_cast<Announcement::Kind>(highest), agreed_subject,
          job_.size() - static_cast<int>(from_last)};
}

void Joining::end_backward() {
  step_is_due_ = true;
  before_use(nullptr, Announcement::kStep);
}

void Joining::before_use(const void* optimizer, Announcement::Kind use) {
  if (optimizer == optimizer_ && std::exchange(step_is_due_, false)) announce(use);
}

void Joining::follow(const std::function<void()>& step) {
  has_finished_ = true;
  // A rank that ends between a reduction and its step keeps the mean, as the others do.
  bool gradients_are_spent = !std::exchange(step_is_due_, false);
  int64_t followed = 0;
  for (Announcement next; (next = announce(Announcement::kNothing)).kind != Announcement::kNothing;
       ++followed) {
    if (next.kind == Announcement::kStep || next.kind == Announcement::kZeroGrad) {
      if (step && next.kind == Announcement::kStep) step();
      gradients_are_spent = true;
    } else if (next.kind != Announcement::kGradients) {
      shadow_batch_norm(job_, next);
    } else if (const auto replica = job_.replicas.at(next.subject).lock()) {
      if (std::exchange(gradients_are_spent, false)) {
        for (const auto& any : job_.live_replicas()) any->clear_gradients();
      }
      replica->shadow_pass(next.first_active_rank);
    }
  }
  const at::Tensor counts = job_.all_gather(kJoinCall, at::tensor(followed));
  const auto last = static_cast<int>(counts.argmin().item<int64_t>());
  for (const auto& replica : job_.live_replicas()) replica->broadcast_state(last);
}

}  // namespace torchrig::detail
