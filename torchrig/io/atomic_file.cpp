#include <fcntl.h>
#include <sys/stat.h>

#include <cerrno>
#include <random>

#include "torchrig/io/file.h"

namespace torchrig::detail {
namespace {

constexpr size_t kWriteBackBytes = 8 << 20;

std::filesystem::path folder_of(const std::filesystem::path& path) {
  return path.has_parent_path() ? path.parent_path() : ".";
}

}  // namespace

AtomicFile::AtomicFile(std::filesystem::path path)
    : path_(std::move(path)),
      temporary_(folder_of(path_) / concat(".torchrig-", ::getpid(), '-', std::random_device()())) {
  struct stat old{};
  const bool replaces = ::stat(path_.c_str(), &old) == 0;
  if (replaces && !S_ISREG(old.st_mode)) fail_on(path_, "not a regular file. Choose another name.");
  std::error_code ignored;  // The open below gives the reason.
  std::filesystem::create_directories(folder_of(path_), ignored);
  // A file without a name leaves nothing behind if the process is killed.
  if (::access("/proc/self/fd", F_OK) == 0) {
    fd_ = Descriptor(::open(folder_of(path_).c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666));
  }
  if (!fd_) {
    fd_ = Descriptor(::open(temporary_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666));
    if (!fd_) fail_to("create");
    named_ = true;
  }
  if (replaces) ::fchmod(fd_.get(), old.st_mode & 0777U);
}

AtomicFile::~AtomicFile() {
  if (named_) ::unlink(temporary_.c_str());
}

void AtomicFile::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t put = ::write(fd_.get(), bytes.data(), std::min(bytes.size(), kWriteBackBytes));
    if (put < 0 && errno == EINTR) continue;
    if (put < 0) fail_to("write");
    bytes = bytes.subspan(put);
    size_ += put;
    // The disk works while we copy, so that little is left for the final sync.
    if (size_ - flushed_ >= kWriteBackBytes) {
      ::sync_file_range(fd_.get(), static_cast<off_t>(flushed_),
                        static_cast<off_t>(size_ - flushed_), SYNC_FILE_RANGE_WRITE);
      flushed_ = size_;
    }
  }
}

void AtomicFile::commit_as(const std::filesystem::path& name) {
  if (::fsync(fd_.get()) != 0) fail_to("write");
  const std::string self = concat("/proc/self/fd/", fd_.get());
  if (!named_ &&
      ::linkat(AT_FDCWD, self.c_str(), AT_FDCWD, temporary_.c_str(), AT_SYMLINK_FOLLOW) != 0) {
    fail_to("create");
  }
  named_ = true;
  if (::rename(temporary_.c_str(), name.c_str()) != 0) fail_to("create");
  named_ = false;
  sync_folder(folder_of(path_));
}

void AtomicFile::fail_to(const char* verb) const {
  const bool full = errno == ENOSPC || errno == EDQUOT || errno == EFBIG;
  fail_on(path_, "cannot ", verb, " it: ", SystemCause(),
          full ? ". Free some space, or save elsewhere." : ".",
          " Any earlier file of this name is untouched.");
}

void sync_folder(const std::filesystem::path& folder) {
  const Descriptor fd(::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // Some file systems cannot sync a folder, and say so with EINVAL.
  if (fd && ::fsync(fd.get()) != 0 && errno != EINVAL) {
    fail_on(folder, "cannot sync the folder: ", SystemCause(), '.');
  }
}

}  // namespace torchrig::detail
