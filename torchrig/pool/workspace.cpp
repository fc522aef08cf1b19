#include "torchrig/pool/workspace.h"

namespace torchrig::detail {

void Workspace::take(int64_t bytes) {
  while (bytes > 0) {
    const int64_t size = std::min(bytes, pool_.arena.largest_free_range());
    const int64_t offset = pool_.arena.allocate(size).value_or(0);
    pool_.arena.discard(offset, size);
    blocks_.emplace_back(offset, size);
    bytes -= size;
  }
  if (!pool_.route.is_direct()) memory_ = std::make_unique<WorkspaceMemory>(pool_, blocks_);
}

void Workspace::release() {
  memory_.reset();
  for (const auto& [offset, size] : std::exchange(blocks_, {})) pool_.arena.free(offset, size);
  is_wanted = false;
  pool_.changed.notify_all();
}

}  // namespace torchrig::detail
