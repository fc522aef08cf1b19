#pragma once

#include "torchrig/pool/executor.h"
#include "torchrig/pool/pool.h"

namespace torchrig::detail {

/// Keeps a model in its pool, and both alive, for as long as there are handles.
struct PoolEntry : Immovable {
  ~PoolEntry() { pool->residency.remove(model); }

  std::shared_ptr<Pool> pool;
  /// The ModelPool owns it, so that no task can be what ends its own thread.
  std::weak_ptr<Executor> executor;
  std::shared_ptr<void> module;
  PooledModel model;
};

class LocalWeights;

/// Runs `body` as a call of the model. It is given the source for a Pipeline around its operators,
/// or null if all weights are there.
void call_in_pool(PoolEntry& entry, const std::function<void(LocalWeights*)>& body);

/// Whether this thread is inside a pooled call or a training step, and so must not wait for one.
bool is_inside_pool();

/// Makes is_inside_pool() true on this thread.
class InsidePool : Immovable {
 public:
  [[nodiscard]] InsidePool();
  ~InsidePool();
};

}  // namespace torchrig::detail
