#pragma once

#include "torchrig/core/intercept.h"
#include "torchrig/pool/pool.h"

namespace torchrig::detail {

/// One forward pass whose weights are still arriving: each operator waits for those among its
/// arguments. A model that streams also gets its room here, a few regions ahead of its use.
/// Operators may come from several threads, so its state is under the pool's mutex.
class Pipeline : public Interceptor {
 public:
  Pipeline(Pool& pool, PooledModel& model) : pool_(pool), model_(model), learns_(!model.has_plan) {}

  void intercept(OperatorCall& call) override;

  /// Waits for the regions of one operator, which keep their places until let_go().
  void hold(const std::vector<Region*>& regions);
  void let_go(const std::vector<Region*>& regions);
  /// Puts a region's copy last.
  void postpone(const Region& region);
  bool learns() const { return learns_; }
  bool streams() const { return streams_; }

  /// After a first pass that went well, sets the order of use and the groups. Needs the mutex.
  void plan();

 private:
  bool look_up_early(OperatorCall& call, const Region& table);
  void place_now(const std::vector<Region*>& regions, PoolLock& lock);
  void place_ahead();
  bool free_used();

  Pool& pool_;
  PooledModel& model_;
  bool learns_;
  bool streams_ = pool_.streaming == &model_;
  uint64_t start_clock_ = pool_.clock;
  size_t ahead_ = 0;
  std::deque<Region*> used_;
  std::vector<Region*> first_uses_;
  std::vector<double> compute_;
  Moment computing_since_ = now();
};

}  // namespace torchrig::detail
