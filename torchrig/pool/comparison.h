#pragma once

#include <memory>
#include <vector>

#include "torchrig/pool/pool.h"

// Finding the resident allocations that equal a model's regions. See Note [Equal weights].
namespace torchrig::detail {

/// Gives each region a new allocation, with a sample from its source if it may be shared. No region
/// may have a place.
void renew_allocations(Weights& weights, const PoolResources& pool);

/// Keeps the candidates for one model's regions in place. It needs the model's call_mutex, and is
/// made and destroyed under the pool's mutex.
class Comparison : Immovable {
 public:
  Comparison(Pool& pool, PooledModel& model);
  ~Comparison();

  bool is_needed() const { return !pairs_.empty(); }
  /// Gives each region the first allocation that equals it. It drops the lock while it waits and
  /// reads, and should have no Ticket, so that other models go on.
  void run(PoolLock& lock);

 private:
  Pool& pool_;
  PooledModel& model_;
  std::vector<std::pair<Region*, std::vector<std::shared_ptr<Allocation>>>> pairs_;
};

}  // namespace torchrig::detail
