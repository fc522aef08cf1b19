#include <fcntl.h>
#include <sys/uio.h>
#include <sys/wait.h>

#include "tests/support/support.h"
#include "torchrig/io/file.h"

namespace {

// How often, out of 20 times, the file seems cached to the user `nobody`.
int times_cached_for_nobody(const std::filesystem::path& path) {
  const pid_t child = ::fork();
  if (child == 0) {
    if (::setuid(65534) != 0) ::_exit(100);
    const rig::detail::InputFile file(path);
    int times = 0;
    for (int i = 0; i < 20; ++i) {
      times += file.is_cached(0, file.size()) ? 1 : 0;
      ::usleep(2000);
    }
    ::_exit(times);
  }
  int status = 0;
  ::waitpid(child, &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

TEST(PageCache, IsSeenTrulyByAUserWhoNeitherOwnsNorMayWriteTheFile) {
  if (::geteuid() != 0) GTEST_SKIP() << "only root can become another user";
  const TempFolder folder;
  std::filesystem::permissions(folder / "", std::filesystem::perms(0755));
  std::ofstream(folder / "weights") << std::string(32 << 20, 'w');
  std::filesystem::permissions(folder / "weights", std::filesystem::perms(0644));
  EXPECT_EQ(times_cached_for_nobody(folder / "weights"), 20);

  const rig::detail::InputFile file(folder / "weights");
  char byte = 0;
  const iovec one{&byte, 1};
  const bool can_ask = ::preadv2(file.descriptor(), &one, 1, 0, RWF_NOWAIT) == 1;
  ::fsync(file.descriptor());
  ::posix_fadvise(file.descriptor(), 0, 0, POSIX_FADV_DONTNEED);
  if (!can_ask || file.is_cached(0, file.size())) GTEST_SKIP() << "this file system cannot tell";
  EXPECT_EQ(times_cached_for_nobody(folder / "weights"), 0);
}

}  // namespace
