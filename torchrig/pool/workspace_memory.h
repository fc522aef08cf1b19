#pragma once

#include <mutex>
#include <unordered_map>

#include "torchrig/core/intercept.h"
#include "torchrig/core/saved_tensors.h"
#include "torchrig/module/tree.h"
#include "torchrig/pool/pool_resources.h"

// Note [Lending the arena]
// A device's arena has no pages to give back, and LibTorch's allocator cannot be made to use it
// and then to leave on demand: one persistent tensor, such as an optimizer's state, would pin it.
// So a step's tensors are made as always. Those that stay, which are what autograd saves and the
// gradients, are then copied into the workspace, and their storages are pointed there. That frees
// their first memory for the next operator. When the workspace ends, whatever is still alive in it
// moves out the same way.
namespace torchrig::detail {

/// Blocks of a device's arena, as memory for tensors on the stream that was current when it was
/// made. It orders that stream against the pool's copies. Any thread may use it.
class WorkspaceMemory : Immovable {
 public:
  WorkspaceMemory(PoolResources& pool, const std::vector<std::pair<int64_t, int64_t>>& blocks);
  ~WorkspaceMemory();

  /// Does nothing for a storage that is elsewhere than on the stream's device, or has no room.
  void move_in(const c10::Storage& storage) const;

 private:
  struct Books;
  struct Lease;

  PoolResources& pool_;
  c10::Stream stream_;
  std::shared_ptr<Books> books_;
};

/// Until the scope ends, the activations of this thread and the gradients of the module go into
/// `memory`. Only storages that were made in the scope move, since others may be in use elsewhere.
class StepInWorkspace : Interceptor {
 public:
  [[nodiscard]] StepInWorkspace(const WorkspaceMemory& memory, const ModuleTree& tree);

 private:
  class SavedTensor;

  void intercept(OperatorCall& call) override;
  bool only_watches() const override { return true; }
  void move_if_new(const at::Tensor& tensor);

  const WorkspaceMemory& memory_;
  /// The parameters' hooks last as long as this.
  std::shared_ptr<void> hooked_ = std::make_shared<int>();
  /// Guards `is_new_` against the thread of the backward pass.
  std::mutex mutex_;
  /// Of each storage that an operator has taken or given. Being held, its address is not reused.
  std::unordered_map<c10::weak_intrusive_ptr<c10::StorageImpl>, bool> is_new_;
  InterceptScope operators_{*this};
  SavedTensorScope saves_;
};

}  // namespace torchrig::detail
