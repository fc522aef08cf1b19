#pragma once

#include "torchrig/pool/pipeline.h"
#include "torchrig/pool/pool.h"

namespace torchrig::detail {

/// The pool's side of one call whose weights are still arriving. A model that streams gets its room
/// here, a few regions ahead of its use. Its state is under the pool's mutex.
class LocalWeights : public WeightSource {
 public:
  LocalWeights(Pool& pool, PooledModel& model)
      : pool_(pool), model_(model), learns_(!model.has_plan) {}

  bool streams() const override { return streams_; }
  void hold(const std::vector<Region*>& regions) override;
  void let_go(const std::vector<Region*>& regions) override;
  at::Tensor look_up_early(Region& region, const at::Tensor& table,
                           const at::Tensor& indices) override;
  void note_write(Region& region) override;

  /// Puts a region's copy last.
  void postpone(const Region& region);
  /// For a call that is no forward pass.
  void stop_learning() { learns_ = false; }
  bool learns() const { return learns_; }

  /// After a first pass that went well, sets the order of use and the groups. Needs the mutex.
  void plan();

 private:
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
