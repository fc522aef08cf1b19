#include "torchrig/parallel/join.h"

#include <mutex>

#include <ATen/ATen.h>

#include "torchrig/comm/collectives.h"
#include "torchrig/comm/differentiable.h"
#include "torchrig/core/text.h"
#include "torchrig/parallel/registry.h"
#include "torchrig/parallel/replica.h"
#include "torchrig/parallel/sync_batch_norm.h"

namespace torchrig::detail {
namespace {

constexpr const char* kAnnouncedSumCall = "a sum for a second derivative or a loss";

// The calls of join() that are under way in this process, on any thread.
struct OpenJoins {
  std::mutex mutex;
  std::vector<Joining*> list;
};

OpenJoins& open_joins() {
  static OpenJoins joins;
  return joins;
}

Joining* find_join(const std::function<bool(const Joining*)>& matches) {
  const std::scoped_lock lock(open_joins().mutex);
  const auto found = std::ranges::find_if(open_joins().list, matches);
  return found != open_joins().list.end() ? *found : nullptr;
}

struct AnnouncedSum : torch::autograd::Function<AnnouncedSum> {
  using Context = torch::autograd::AutogradContext;

  static at::Tensor forward(Context* context, const at::Tensor& tensor, Team* team) {
    save_team(*context, *team);
    at::Tensor total = tensor.clone(at::MemoryFormat::Contiguous);
    if (Joining::on(*team) == nullptr) {
      all_reduce_any(*team, total, Reduce::Sum);
      return total;
    }
    // A finished rank knows only the number of values, so they travel in one dtype, on the CPU.
    const at::Tensor wire = total.to(at::kCPU, at::kDouble);
    announce(*team, Announcement::kSum, wire.numel());
    team->all_reduce(kAnnouncedSumCall, wire, Reduce::Sum);
    return total.copy_(wire);
  }
  static torch::autograd::variable_list backward(Context* context,
                                                 const torch::autograd::variable_list& gradients) {
    return {announced_sum(*saved_team(*context), gradients[0]), {}};
  }
};

}  // namespace

void Joining::run(const std::shared_ptr<Team>& team, const void* reducer,
                  const std::function<void()>& loop, const std::function<void()>& step) {
  if (!team || team->size() == 1) {
    loop();
    return;
  }
  Joining joining(*team, reducer);
  loop();
  joining.follow(step);
}

Joining* Joining::on(const Team& team) {
  return find_join([&](const Joining* join) { return &join->team_ == &team; });
}

Joining* Joining::for_reducer(const void* reducer) {
  return find_join([&](const Joining* join) { return join->reducer_ == reducer; });
}

Joining::Joining(Team& team, const void* reducer) : team_(team), reducer_(reducer) {
  if (on(team) != nullptr) fail("join() cannot be nested. One call serves all wrapped models.");
  const std::scoped_lock lock(open_joins().mutex);
  open_joins().list.push_back(this);
}

Joining::~Joining() {
  const std::scoped_lock lock(open_joins().mutex);
  std::erase(open_joins().list, this);
}

Announcement Joining::announce(Announcement::Kind kind, int64_t subject) const {
  // One maximum gives the highest and the lowest kind of the active ranks, and the first of them.
  const bool is_active = kind != Announcement::kNothing;
  std::array<int64_t, 4> words{kind, is_active ? -kind : INT64_MIN, subject,
                               is_active ? team_.size() - team_.rank() : 0};
  team_.all_reduce(kJoinCall, at::from_blob(words.data(), {4}, at::kLong), Reduce::Max,
                   /*check=*/true);
  const auto [highest, negated_lowest, agreed_subject, from_last] = words;
  if (highest != Announcement::kNothing && highest != -negated_lowest) {
    fail(
        "In join(), the ranks that still have batches are doing different things, as when one "
        "steps while another accumulates. They must step after the same passes: leave an "
        "unfinished step as it is, and the rank will complete it with the others.");
  }
  return {static_cast<Announcement::Kind>(highest), agreed_subject,
          team_.size() - static_cast<int>(from_last)};
}

void Joining::end_backward() {
  step_is_due_ = true;
  if (reducer_ == nullptr) before_use(Announcement::kStep);
}

void Joining::before_use(Announcement::Kind use) {
  if (std::exchange(step_is_due_, false)) announce(use);
}

void Joining::follow_pass(const Announcement& pass, bool gradients_are_spent) const {
  const auto replicas = replicas_on(team_);
  if (gradients_are_spent) {
    for (const auto& replica : replicas) replica->clear_gradients();
    Claim::clear_gradients(team_);
  }
  const auto found = std::ranges::find(replicas, pass.subject, &Replica::number);
  if (found != replicas.end()) (*found)->shadow_pass(pass.first_active_rank);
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
    } else if (next.kind == Announcement::kGradients) {
      follow_pass(next, std::exchange(gradients_are_spent, false));
    } else if (next.kind == Announcement::kSum) {
      team_.all_reduce(kAnnouncedSumCall, at::zeros({next.subject}, at::kDouble), Reduce::Sum);
    } else {
      shadow_batch_norm(team_, next);
    }
  }
  const at::Tensor counts = team_.all_gather(kJoinCall, at::tensor(followed));
  const auto last = static_cast<int>(counts.argmin().item<int64_t>());
  for (const auto& replica : replicas_on(team_)) replica->broadcast_state(last);
}

int announce(const Team& team, Announcement::Kind kind, int64_t subject) {
  const Joining* joining = Joining::on(team);
  return joining != nullptr ? joining->announce(kind, subject).first_active_rank : 0;
}

at::Tensor announced_sum(Team& team, const at::Tensor& tensor) {
  return AnnouncedSum::apply(tensor, &team);
}

}  // namespace torchrig::detail
