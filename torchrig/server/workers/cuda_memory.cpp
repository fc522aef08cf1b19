#include <ATen/Context.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

#include "torchrig/server/workers/shared_arena.h"

namespace torchrig::detail {

void torchrig_share_cuda_memory(void* first, ArenaHandle& handle) {
  const c10::cuda::CUDAGuard guard(handle.device);
  const auto shared = c10::cuda::CUDACachingAllocator::shareIpcHandle(first);
  handle.ipc_handle = shared.handle;
  handle.offset = shared.offset;
}

void torchrig_open_cuda_memory(const ArenaHandle& handle, std::shared_ptr<std::byte>& first) {
  at::globalContext().lazyInitDevice(at::kCUDA);
  const c10::cuda::CUDAGuard guard(handle.device);
  const std::shared_ptr<void> allocation =
      c10::cuda::CUDACachingAllocator::getIpcDevPtr(handle.ipc_handle);
  first = {allocation, static_cast<std::byte*>(allocation.get()) + handle.offset};
}

}  // namespace torchrig::detail
