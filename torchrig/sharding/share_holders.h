#pragma once

#include "torchrig/comm/team.h"
#include "torchrig/core/share.h"

namespace torchrig::detail {

class TransferScheduler;

/// The ranks of one fully sharded model. The shares are cut within `team`. If other teams repeat
/// them, `across` has the ranks with this one's shares. `all` has every rank.
class ShareHolders : public Holders {
 public:
  /// Collective among all.
  ShareHolders(std::shared_ptr<Team> team, bool replicate);

  /// Those of a fully sharded tensor.
  static ShareHolders& of(const Share& share) {
    return static_cast<ShareHolders&>(*share.holders());
  }

  Team& team() const { return *team_; }
  const std::shared_ptr<Team>& all() const { return all_; }
  /// Null if there is one team.
  Team* across() const { return across_.get(); }
  TransferScheduler& scheduler() const { return *scheduler_; }

  Range own_range(int64_t numel) const { return shard_of(numel, team_->rank(), team_->size()); }
  /// For each share, the rank among all that has it in the first team.
  const std::vector<int>& first_team() const { return first_team_; }
  bool is_in_first_team() const { return first_team_[team_->rank()] == all_->rank(); }

  /// Collective within the team. Each passes its share of a flat tensor, and gets all of that.
  at::Tensor gather_flat(const char* what, int64_t numel, const at::Tensor& own) const;

  const std::vector<int>& world_ranks() const override { return all_->world_ranks(); }
  bool is_first_rank() const override { return all_->rank() == 0; }
  std::string of_first_rank(const char* what, const std::function<std::string()>& work) override;
  at::Tensor gather(const char* what, const Share& share) override {
    return gather_flat(what, share.whole_numel(), share.memory());
  }
  void before_write() override;

 private:
  void meet_other_teams();

  std::shared_ptr<Team> team_;
  std::shared_ptr<Team> all_;
  std::shared_ptr<Team> across_;
  std::vector<int> first_team_;
  std::shared_ptr<TransferScheduler> scheduler_;
};

}  // namespace torchrig::detail
