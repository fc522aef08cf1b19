#include "torchrig/server/workers/shared_arena.h"

#include <fcntl.h>

#ifdef TORCHRIG_WITH_CUDA
#include <ATen/Context.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#endif

namespace torchrig::detail {

ArenaHandle share_arena(const Arena& arena, at::Device device) {
  ArenaHandle handle{device, arena.capacity()};
#ifdef TORCHRIG_WITH_CUDA
  if (device.is_cuda()) {
    const c10::cuda::CUDAGuard guard(device);
    const auto shared = c10::cuda::CUDACachingAllocator::shareIpcHandle(arena.address(0));
    handle.ipc_handle = shared.handle;
    handle.offset = shared.offset;
    return handle;
  }
#endif
  if (!device.is_cpu())
    fail("This build cannot share the memory of ", device, " with workers. Use --workers 0.");
  handle.file = Descriptor(
      ::open(concat("/proc/self/fd/", arena.descriptor()).c_str(), O_RDONLY | O_CLOEXEC));
  if (!handle.file)
    fail("Cannot share the weights with workers: ", SystemCause(),
         ". Mount /proc, or use --workers 0.");
  return handle;
}

std::shared_ptr<std::byte> open_arena(const ArenaHandle& handle) {
#ifdef TORCHRIG_WITH_CUDA
  if (handle.device.is_cuda()) {
    at::globalContext().lazyInitDevice(at::kCUDA);
    const c10::cuda::CUDAGuard guard(handle.device);
    const std::shared_ptr<void> allocation =
        c10::cuda::CUDACachingAllocator::getIpcDevPtr(handle.ipc_handle);
    return {allocation, static_cast<std::byte*>(allocation.get()) + handle.offset};
  }
#endif
  const auto mapping =
      std::make_shared<Mapping>(handle.bytes, MAP_SHARED, handle.file.get(), PROT_READ);
  ::madvise(mapping->data(), mapping->size(), MADV_HUGEPAGE);
  return {mapping, mapping->data()};
}

}  // namespace torchrig::detail
