#pragma once

#include "torchrig/core/cuda_module.h"
#include "torchrig/pool/arena.h"

// The front's arena in a worker: on the CPU through a mapping that can only be read, and on a GPU
// through CUDA's IPC.
namespace torchrig::detail {

struct ArenaHandle {
  at::Device device = at::kCPU;
  int64_t bytes = 0;
  /// On the CPU, a descriptor that cannot write.
  Descriptor file = {};
  /// On a GPU, the allocation's handle, and the arena's offset in it.
  std::string ipc_handle = {};
  int64_t offset = 0;
};

ArenaHandle share_arena(const Arena& arena, at::Device device);

/// Its first byte. It stays open while the result lives.
std::shared_ptr<std::byte> open_arena(const ArenaHandle& handle);

/// The same two on a GPU. See Note [The CUDA module].
TORCHRIG_CUDA_ENTRY void torchrig_share_cuda_memory(void* first, ArenaHandle& handle);
TORCHRIG_CUDA_ENTRY void torchrig_open_cuda_memory(const ArenaHandle& handle,
                                                   std::shared_ptr<std::byte>& first);

}  // namespace torchrig::detail
