#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <utility>

#include "torchrig/core/scope.h"
#include "torchrig/core/text.h"

namespace torchrig::detail {

/// Owns a file descriptor. A negative one is none.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int fd) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(other.release()) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    const Descriptor old(std::exchange(fd_, other.release()));
    return *this;
  }
  ~Descriptor() {
    if (fd_ >= 0) ::close(fd_);
  }

  int get() const { return fd_; }
  int release() { return std::exchange(fd_, -1); }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

/// A file of zeros that has no name, and takes memory only where it is written.
inline Descriptor memory_file(const char* label, int64_t size) {
  Descriptor file(::memfd_create(label, MFD_CLOEXEC));
  if (!file || ::ftruncate(file.get(), size) != 0)
    fail("Cannot make ", size, " bytes of shared memory: ", SystemCause(), '.');
  return file;
}

/// Owns a mapping.
class Mapping : Immovable {
 public:
  Mapping(size_t size, int flags, int fd = -1, int access = PROT_READ | PROT_WRITE)
      : data_(::mmap(nullptr, size, access, flags, fd, 0)), size_(size) {
    if (data_ == MAP_FAILED) fail("Cannot map ", size, " bytes: ", SystemCause(), '.');
  }
  ~Mapping() { ::munmap(data_, size_); }

  std::byte* data() const { return static_cast<std::byte*>(data_); }
  size_t size() const { return size_; }

 private:
  void* data_;
  size_t size_;
};

/// Rounds up to a multiple of `step`.
template <typename Integer>
constexpr Integer round_up(Integer value, Integer step) {
  return (value + step - 1) / step * step;
}

}  // namespace torchrig::detail
