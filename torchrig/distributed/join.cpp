#include "torchrig/distributed/join.h"

#include <ATen/ATen.h>

#include "torchrig/core/text.h"
#include "torchrig/distributed/replica.h"
#include "torchrig/distributed/sync_batch_norm.h"

namespace torchrig {
namespace detail {

Joining::Joining(Job& job) : job_(job) {
  if (job.joining != nullptr) fail("join() cannot be nested. One call serves all wrapped models.");
  job.joining = this;
}

Joining::~Joining() {
  job_.joining = nullptr;
}

Announcement Joining::announce(Announcement::Kind kind, int64_t subject) const {
  const int size = job_.size();
  std::array<int64_t, 3> words{kind, subject,
                               kind == Announcement::kNothing ? 0 : size - job_.rank()};
  job_.all_reduce(kJoinCall, at::from_blob(words.data(), {3}, at::kLong), Reduce::Max,
                  /*check=*/true);
  return {static_cast<Announcement::Kind>(words[0]), words[1], size - static_cast<int>(words[2])};
}

void Joining::end_backward() {
  step_is_due_ = true;
  if (!wrapper_in_use_) announce_step();
}

void Joining::announce_step() {
  if (std::exchange(step_is_due_, false)) announce(Announcement::kStep);
}

}  // namespace detail

void join(const std::function<void()>& loop, const std::function<void()>& step) {
  using detail::Announcement;
  const auto job = detail::Job::for_call("join");
  if (!job) {
    loop();
    return;
  }
  detail::Joining joining(*job);
  loop();
  bool gradients_are_spent = !joining.end_loop();
  int64_t followed = 0;
  for (Announcement next;
       (next = joining.announce(Announcement::kNothing)).kind != Announcement::kNothing;
       ++followed) {
    if (next.kind == Announcement::kStep) {
      if (step) step();
      gradients_are_spent = true;
    } else if (next.kind != Announcement::kGradients) {
      detail::shadow_batch_norm(*job, next);
    } else if (const auto replica = job->replicas.at(next.subject).lock()) {
      if (std::exchange(gradients_are_spent, false)) {
        for (const auto& any : job->live_replicas()) any->clear_gradients();
      }
      replica->shadow_pass(next.first_active_rank);
    }
  }
  const at::Tensor counts = job->all_gather(detail::kJoinCall, at::tensor(followed));
  const auto last = static_cast<int>(counts.argmin().item<int64_t>());
  for (const auto& replica : job->live_replicas()) replica->broadcast_state(last);
}

}  // namespace torchrig
