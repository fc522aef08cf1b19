#pragma once

#include "torchrig/pool/executor.h"
#include "torchrig/pool/pool.h"

namespace torchrig::detail {

class PooledBase;

/// Keeps a model in its pool, and both alive, for as long as there are handles.
struct PoolEntry : Immovable {
  ~PoolEntry() { pool->residency.remove(model); }

  std::shared_ptr<Pool> pool;
  /// The ModelPool owns it, so that no task can be what ends its own thread.
  std::weak_ptr<Executor> executor;
  std::shared_ptr<void> module;
  PooledModel model;
  /// Null until it has a variant.
  std::shared_ptr<PooledBase> as_base;
  std::mutex becoming_base;
};

class LocalWeights;

/// Runs `body` as a call of the model. It is given the source for a Pipeline around its operators,
/// or null if all weights are there. Each of the models `beside` it is whole in the arena for the
/// call, or else has no place: the call waits for no room but its own model's.
void call_in_pool(PoolEntry& entry, const std::function<void(LocalWeights*)>& body,
                  std::vector<PooledModel*> beside = {});

/// Pins the model and binds its weights, so that its module can be used outside any call, until the
/// result goes.
std::shared_ptr<void> lend(const std::shared_ptr<PoolEntry>& entry);

/// Whether this thread is inside a pooled call or a training step, and so must not wait for one.
bool is_inside_pool();

/// Makes is_inside_pool() true on this thread.
class InsidePool : Immovable {
 public:
  [[nodiscard]] InsidePool();
  ~InsidePool();
};

}  // namespace torchrig::detail
