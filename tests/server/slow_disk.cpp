// With LD_PRELOAD, each large read of a file takes a second.

#include <sys/syscall.h>
#include <unistd.h>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" ssize_t pread(int descriptor, void* to, size_t bytes, off_t offset) {
  if (bytes >= 500'000) ::sleep(1);
  return ::syscall(SYS_pread64, descriptor, to, bytes, offset);
}
