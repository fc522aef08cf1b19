#include "torchrig/cpu/allocator.h"

#include <pthread.h>

#include <atomic>
#include <mutex>

#include <c10/core/CPUAllocator.h>

#include "torchrig/cpu/block_cache.h"
#include "torchrig/cpu/spare_memory.h"
#include "torchrig/cpu/tuning.h"

namespace torchrig {
namespace {

// malloc serves smaller blocks from its heap, and so reuses them.
constexpr size_t kLeastCachedBytes = 32 << 10;

// Once set, it stays LibTorch's allocator, and is never destroyed: storages point to it, and oneDNN
// frees through whichever allocator is the present one.
class CachingAllocator : public c10::Allocator {
 public:
  static CachingAllocator& instance() {
    static auto& allocator = *new CachingAllocator;
    return allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    return is_on_ ? from_cache(bytes, &free_cached) : stock_.allocate(bytes);
  }

  c10::DataPtr from_cache(size_t bytes, c10::DeleterFnPtr deleter) {
    void* block = nullptr;
    if (bytes >= kLeastCachedBytes) {
      const std::scoped_lock lock(mutex_);
      block = cache_.allocate(bytes);
    }
    // The stock allocator also has the message for a lack of memory.
    if (block == nullptr) return stock_.allocate(bytes);
    c10::profiledCPUMemoryReporter().New(block, bytes);
    return {block, block, deleter, at::kCPU};
  }

  static void keep(void* block) {
    c10::profiledCPUMemoryReporter().Delete(block);
    const std::scoped_lock lock(instance().mutex_);
    instance().cache_.free(block);
  }

  // oneDNN hands back bare pointers, which may be from either allocator.
  c10::DeleterFnPtr raw_deleter() const override {
    return [](void* block) {
      if (instance().owns(block)) {
        free_cached(block);
      } else {
        instance().stock_.raw_deallocate(block);
      }
    };
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  void enable(bool on) {
    if (on && c10::GetCPUAllocator() == &stock_) c10::SetCPUAllocator(this);
    is_on_ = on;
    if (!on) release();
  }

  void release() {
    const std::scoped_lock lock(mutex_);
    cache_.release();
  }

  int64_t kept_bytes() {
    const std::scoped_lock lock(mutex_);
    return cache_.kept_bytes();
  }

 private:
  // A child of fork() must not inherit the mutex from a thread that it lacks.
  CachingAllocator() {
    const auto unlock = [] { instance().mutex_.unlock(); };
    ::pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  bool owns(void* block) {
    const std::scoped_lock lock(mutex_);
    return cache_.owns(block);
  }

  static void free_cached(void* block) {
    keep(block);
    if (!instance().is_on_) instance().release();
  }

  c10::Allocator& stock_ = *c10::GetDefaultCPUAllocator();
  std::atomic<bool> is_on_ = false;
  std::mutex mutex_;
  detail::BlockCache cache_{[] { return detail::spare_memory(); }};
};

struct ReusingAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    return CachingAllocator::instance().from_cache(bytes, &CachingAllocator::keep);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

}  // namespace

c10::Allocator& detail::reusing_allocator() {
  static auto& allocator = *new ReusingAllocator;
  return allocator;
}

void detail::use_block_cache(bool on) {
  CachingAllocator::instance().enable(on);
}

int64_t cached_memory_bytes() {
  return CachingAllocator::instance().kept_bytes();
}

void release_cached_memory() {
  CachingAllocator::instance().release();
}

}  // namespace torchrig
