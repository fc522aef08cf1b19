#pragma once

#include <memory>
#include <optional>

#include <ATen/core/Tensor.h>

#include "torchrig/core/posix.h"
#include "torchrig/pool/free_list.h"

namespace torchrig::detail {

/// One allocation, handed out in 512-byte blocks, lowest address first. The pool's mutex
/// guards it.
class Arena : Immovable {
 public:
  Arena(at::Device device, int64_t capacity, bool is_shared);

  /// Sizes are multiples of 512.
  std::optional<int64_t> allocate(int64_t bytes) { return free_list_.take(bytes); }
  void free(int64_t offset, int64_t bytes) { free_list_.add(offset, bytes); }

  /// On the CPU, gives a range's pages back to the kernel until they are next written.
  void discard(int64_t offset, int64_t bytes) const;

  at::Tensor bytes(int64_t offset, int64_t count) const { return memory_.narrow(0, offset, count); }
  std::byte* address(int64_t offset) const { return base_ + offset; }
  int64_t capacity() const { return memory_.numel(); }
  /// Of an arena on the CPU that is shared.
  int descriptor() const { return file_.get(); }
  int64_t free_bytes() const { return free_list_.total(); }
  int64_t largest_free_range() const { return free_list_.largest(); }

 private:
  Descriptor file_;
  std::unique_ptr<Mapping> mapping_;
  at::Tensor memory_;
  std::byte* base_;
  FreeList free_list_;
};

/// Drops the pages that lie wholly within a range of a private mapping.
void discard_pages(std::byte* start, int64_t bytes);

}  // namespace torchrig::detail
