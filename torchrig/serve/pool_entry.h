#pragma once

#include "torchrig/serve/residency.h"
#include "torchrig/serve/workers.h"

namespace torchrig::detail {

/// Keeps a model in its pool, and both alive, for as long as there are handles.
struct PoolEntry : Immovable {
  ~PoolEntry() { pool->remove(model); }

  std::shared_ptr<Residency> pool;
  /// The ModelPool owns these, so that no task can be what ends its own thread.
  std::weak_ptr<Workers> workers;
  std::shared_ptr<void> module;
  PooledModel model;
};

/// Whether this thread is inside a pooled call or a training step, and so must not wait for one.
bool is_inside_pool();

class InsidePool : Immovable {
 public:
  [[nodiscard]] InsidePool();
  ~InsidePool();
};

}  // namespace torchrig::detail
