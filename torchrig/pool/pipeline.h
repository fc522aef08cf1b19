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

  /// After a first pass that went well, sets the order of use and the groups. Needs the mutex.
  void plan();

 private:
  void collect(const c10::IValue& value, std::vector<Region*>& regions) const;
  bool look_up_early(OperatorCall& call, const Region& table);
  void acquire(const std::vector<Region*>& regions);
  void place_now(const std::vector<Region*>& regions, PoolLock& lock);
  void place_ahead();
  bool free_used();

  Pool& pool_;
  PooledModel& model_;
  bool learns_;
  uint64_t start_clock_ = pool_.clock;
  size_t ahead_ = 0;
  std::deque<Region*> used_;
  std::vector<Region*> first_uses_;
  std::vector<double> compute_;
  Moment computing_since_ = now();
};

}  // namespace torchrig::detail
