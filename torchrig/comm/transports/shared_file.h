#pragma once

#include <fcntl.h>
#include <sys/stat.h>

#include <sstream>
#include <string>

#include "torchrig/core/posix.h"

// How the ranks of a host come to have one file that has no name.
namespace torchrig::detail {

/// With this, another process of this user can open the file, as long as this one has it open.
inline std::string ipc_handle_for(const Descriptor& file) {
  struct stat info{};
  ::fstat(file.get(), &info);
  return concat("/proc/", ::getpid(), "/fd/", file.get(), ' ', info.st_dev, ' ', info.st_ino);
}

/// None unless the handle leads to that very file, with this size.
inline Descriptor open_ipc_handle(const std::string& ipc_handle, size_t bytes) {
  std::string path;
  dev_t device = 0;
  ino_t inode = 0;
  std::istringstream(ipc_handle) >> path >> device >> inode;
  // In another container the same path may lead elsewhere, so look before opening.
  struct stat info{};
  if (::stat(path.c_str(), &info) != 0 || info.st_dev != device || info.st_ino != inode ||
      info.st_uid != ::geteuid() || std::cmp_not_equal(info.st_size, bytes))
    return {};
  return Descriptor(::open(path.c_str(), O_RDWR | O_CLOEXEC));
}

}  // namespace torchrig::detail
