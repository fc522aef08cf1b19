#include "torchrig/server/shared_arena.h"

#include <fcntl.h>

#ifdef TORCHRIG_WITH_CUDA
#include <ATen/Context.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#endif

namespace torchrig::detail {

ArenaTicket share_arena(const Arena& arena, at::Device device) {
  ArenaTicket ticket{device, arena.capacity()};
#ifdef TORCHRIG_WITH_CUDA
  if (device.is_cuda()) {
    const c10::cuda::CUDAGuard guard(device);
    const auto shared = c10::cuda::CUDACachingAllocator::shareIpcHandle(arena.address(0));
    ticket.handle = shared.handle;
    ticket.offset = shared.offset;
    return ticket;
  }
#endif
  if (!device.is_cpu())
    fail("This build cannot share the memory of ", device, " with workers. Use --workers 0.");
  ticket.file = Descriptor(
      ::open(concat("/proc/self/fd/", arena.descriptor()).c_str(), O_RDONLY | O_CLOEXEC));
  if (!ticket.file)
    fail("Cannot share the weights with workers: ", errno_text(),
         ". Mount /proc, or use --workers 0.");
  return ticket;
}

std::shared_ptr<std::byte> open_arena(const ArenaTicket& ticket) {
#ifdef TORCHRIG_WITH_CUDA
  if (ticket.device.is_cuda()) {
    at::globalContext().lazyInitDevice(at::kCUDA);
    const c10::cuda::CUDAGuard guard(ticket.device);
    const std::shared_ptr<void> allocation =
        c10::cuda::CUDACachingAllocator::getIpcDevPtr(ticket.handle);
    return {allocation, static_cast<std::byte*>(allocation.get()) + ticket.offset};
  }
#endif
  const auto mapping =
      std::make_shared<Mapping>(ticket.bytes, MAP_SHARED, ticket.file.get(), PROT_READ);
  ::madvise(mapping->data(), mapping->size(), MADV_HUGEPAGE);
  return {mapping, mapping->data()};
}

}  // namespace torchrig::detail
