#pragma once

#include "torchrig/pool/workspace_memory.h"

namespace torchrig::detail {

/// The blocks of the arena that are kept for a training task's activations. Only the task takes and
/// releases them; a request that needs them says so, and waits. All of it needs the pool's mutex.
class Workspace : Immovable {
 public:
  explicit Workspace(PoolResources& pool) : pool_(pool) {}

  bool is_held() const { return !blocks_.empty(); }
  /// The arena must have that many bytes free, in any number of ranges.
  void take(int64_t bytes);
  void release();
  /// While it is held on a device. On the CPU its pages go back to the system instead.
  const WorkspaceMemory* memory() const { return memory_.get(); }

  bool is_wanted = false;
  bool has_task = false;

 private:
  PoolResources& pool_;
  std::vector<std::pair<int64_t, int64_t>> blocks_;
  std::unique_ptr<WorkspaceMemory> memory_;
};

}  // namespace torchrig::detail
