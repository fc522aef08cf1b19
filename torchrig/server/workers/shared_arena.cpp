#include "torchrig/server/workers/shared_arena.h"

#include <fcntl.h>

namespace torchrig::detail {

ArenaHandle share_arena(const Arena& arena, at::Device device) {
  ArenaHandle handle{device, arena.capacity()};
  if (device.is_cuda()) {
    const auto share = TORCHRIG_FIND_CUDA_ENTRY(torchrig_share_cuda_memory);
    if (share == nullptr)
      fail("Cannot share a GPU's memory with workers. ", cuda_module_problem(),
           " Or use --workers 0.");
    share(arena.address(0), handle);
    return handle;
  }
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
  if (handle.device.is_cuda()) {
    const auto open = TORCHRIG_FIND_CUDA_ENTRY(torchrig_open_cuda_memory);
    if (open == nullptr) fail(cuda_module_problem());
    std::shared_ptr<std::byte> first;
    open(handle, first);
    return first;
  }
  const auto mapping =
      std::make_shared<Mapping>(handle.bytes, MAP_SHARED, handle.file.get(), PROT_READ);
  ::madvise(mapping->data(), mapping->size(), MADV_HUGEPAGE);
  return {mapping, mapping->data()};
}

}  // namespace torchrig::detail
