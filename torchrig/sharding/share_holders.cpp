#include "torchrig/sharding/share_holders.h"

#include <numeric>

#include <ATen/ATen.h>

#include "torchrig/comm/together.h"
#include "torchrig/sharding/transfer_scheduler.h"
#include "torchrig/sharding/unobserved.h"

namespace torchrig::detail {

ShareHolders::ShareHolders(std::shared_ptr<Team> team, bool replicate)
    : team_(std::move(team)), all_(team_), first_team_(team_->size()) {
  std::iota(first_team_.begin(), first_team_.end(), 0);
  if (replicate && team_->parent() && team_->parent()->size() > team_->size()) meet_other_teams();
  scheduler_ = TransferScheduler::of(team_);
}

void ShareHolders::meet_other_teams() {
  all_ = team_->parent();
  const at::Tensor teams = all_->all_gather(
      "fully_shard in teams", at::tensor({team_->size(), team_->world_ranks()[0]}, at::kInt), true);
  const auto of_rank = teams.accessor<int, 2>();
  first_team_.clear();
  for (int rank = 0; rank < all_->size(); ++rank) {
    if (of_rank[rank][0] != of_rank[0][0]) {
      fail("fully_shard() needs teams of one size, but that of rank ", world_ranks()[0], " has ",
           of_rank[0][0], " ranks, and that of rank ", world_ranks()[rank], " has ",
           of_rank[rank][0],
           ". Split evenly, or turn FullyShardOptions::replicate off to train a model in each.");
    }
    if (of_rank[rank][1] == of_rank[0][1]) first_team_.push_back(rank);
  }
  across_ = all_->split(team_->rank());
}

at::Tensor ShareHolders::gather_flat(const char* what, int64_t numel, const at::Tensor& own) const {
  const Unobserved plain;
  const at::Tensor whole = at::empty({numel}, own.options());
  whole.narrow(0, own_range(numel).begin, own.numel()).copy_(own);
  if (team_->size() == 1) return whole;
  team_->run(Call(what, whole), whole.device(), true, [&](Transport& transport, Waiter& waiter) {
    transport.all_gather_shards(whole, {}, waiter);
  });
  return whole;
}

std::string ShareHolders::of_first_rank(const char* what,
                                        const std::function<std::string()>& work) {
  return gather_results(all_.get(), what, work)[0];
}

void ShareHolders::before_write() {
  scheduler_->forget_weights();
}

}  // namespace torchrig::detail
