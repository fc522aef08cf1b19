#include <fcntl.h>
#include <sys/stat.h>
#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>

#include "torchrig/io/file.h"

namespace torchrig::detail {
namespace {

constexpr uint64_t kDirectAlignment = 4096;
constexpr uint64_t kSmallRead = 256 << 10;
constexpr uint64_t kMostSmallDirectReads = 100;
constexpr uint64_t kBounceBytes = 4 << 20;

// O_NONBLOCK keeps the open of a pipe from hanging.
Descriptor open_to_read(const std::filesystem::path& path) {
  return Descriptor(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
}

FileStamp stamp_from(int status, const struct stat& info) {
  if (status != 0 || !S_ISREG(info.st_mode)) return {};
  const auto nanoseconds = [](timespec time) {
    return (time.tv_sec * 1'000'000'000) + time.tv_nsec;
  };
  return {info.st_dev,
          std::max<uint64_t>(info.st_ino, 1),
          static_cast<uint64_t>(info.st_size),
          nanoseconds(info.st_mtim),
          nanoseconds(info.st_ctim),
          info.st_nlink};
}

bool shows_a_write(const FileStamp& before, const FileStamp& now) {
  return !now.is_same_file(before) || now.size != before.size ||
         now.modified_ns != before.modified_ns;
}

}  // namespace

FileStamp FileStamp::of(const std::filesystem::path& path) {
  struct stat info{};
  return stamp_from(::stat(path.c_str(), &info), info);
}

FileStamp FileStamp::of(int descriptor) {
  struct stat info{};
  return stamp_from(::fstat(descriptor, &info), info);
}

InputFile::InputFile(std::filesystem::path path)
    : path_(std::move(path)), anchored_path_(anchored(path_)), fd_(open_to_read(path_)) {
  if (!fd_) fail_on(path_, "cannot open it: ", SystemCause(), '.');
  last_seen_ = stamp_ = FileStamp::of(fd_.get());
  if (!stamp_) fail_on(path_, "not a regular file. Copy its contents into one.");
}

bool InputFile::has_changed() const {
  const std::scoped_lock lock(comparing_);
  FileStamp now = FileStamp::of(fd_.get());
  if (now == last_seen_) return false;
  if (shows_a_write(stamp_, now)) return true;
  // The name is looked at first: if it has gone by the second look, the count of links shows that.
  const bool has_its_name = FileStamp::of(anchored_path_).is_same_file(now);
  now = FileStamp::of(fd_.get());
  if (shows_a_write(stamp_, now) || (has_its_name && now.links == last_seen_.links)) return true;
  last_seen_ = now;
  return false;
}

bool InputFile::was_written() const {
  return shows_a_write(stamp_, FileStamp::of(fd_.get()));
}

void InputFile::rest() const {
  fd_ = {};
  direct_ = {};
  residency_ = nullptr;
}

void InputFile::wake() const {
  if (fd_) return;
  fd_ = open_to_read(anchored_path_);
  if (was_written()) fd_ = {};
}

void InputFile::require_unchanged() const {
  if (has_changed()) {
    fail_on(path_,
            "it was rewritten while it was being read. Try again. To replace a file that is in "
            "use, write another and rename it.");
  }
}

void InputFile::open_direct() const {
  const std::scoped_lock lock(opening_);
  if (residency_) return;
  const std::string self = concat("/proc/self/fd/", fd_.get());
  direct_ = Descriptor(::open(self.c_str(), O_RDONLY | O_CLOEXEC | O_DIRECT));
  // A mapping that could be written to would count against a limit on private memory.
  residency_ = std::make_shared<Mapping>(stamp_.size, MAP_PRIVATE, fd_.get(), PROT_READ);
}

void InputFile::require(uint64_t offset, uint64_t size) const {
  if (offset > stamp_.size || size > stamp_.size - offset) {
    fail_on(path_, "the file is truncated: it has ", stamp_.size, " bytes, but should hold ", size,
            " from byte ", offset, " on. If it is a download or a copy, repeat that.");
  }
}

void InputFile::read(uint64_t offset, std::span<std::byte> out) const {
  require(offset, out.size());
  while (!out.empty()) {
    const ssize_t got = ::pread(fd_.get(), out.data(), out.size(), static_cast<off_t>(offset));
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) fail_on(path_, "cannot read at byte ", offset, ": ", SystemCause(), '.');
    if (got == 0) fail_on(path_, "the file was truncated while open. Restore it and try again.");
    out = out.subspan(got);
    offset += got;
  }
}

std::string InputFile::read(uint64_t offset, uint64_t size) const {
  require(offset, size);
  std::string text(size, '\0');
  read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

void InputFile::read_once(uint64_t offset, std::span<std::byte> out) const {
  require(offset, out.size());
  // A lone small read through the cache would start read-ahead, which then competes with the direct
  // reads around it. A long run of small ones is what read-ahead is for.
  small_reads_ = out.size() < kSmallRead ? small_reads_ + 1 : 0;
  const bool is_cold =
      !out.empty() && small_reads_ <= kMostSmallDirectReads && !is_cached(offset, out.size());
  const size_t done = is_cold && direct_ ? read_direct(offset, out) : 0;
  read(offset + done, out.subspan(done));
}

void InputFile::will_read(uint64_t offset, uint64_t size) const {
  ::posix_fadvise(fd_.get(), static_cast<off_t>(offset), static_cast<off_t>(size),
                  POSIX_FADV_WILLNEED);
}

// Samples pages away from the ends, which the reads of neighbours may have brought in. Asking can
// bring a page in too, so each time it asks for others.
bool InputFile::is_cached(uint64_t offset, uint64_t size) const {
  open_direct();
  const uint64_t quarter = size / 4;
  const uint64_t shift = (samples_++ * 0x9e3779b97f4a7c15 >> 20U) % std::max<uint64_t>(quarter, 1);
  return std::ranges::all_of(std::array{0U, 1U, 2U}, [&](uint64_t i) {
    return has_page_at(offset + (quarter / 2) + (i * quarter) + shift);
  });
}

// mincore() calls every page present in a file that the user neither owns nor may write, so only
// its no counts. A read that cannot block decides the rest, on the file systems that have one.
bool InputFile::has_page_at(uint64_t offset) const {
  static const auto page = static_cast<uint64_t>(::sysconf(_SC_PAGESIZE));
  unsigned char byte = 0;
  if (::mincore(residency_->data() + (offset / page * page), 1, &byte) == 0 && (byte & 1U) == 0)
    return false;
  const iovec one{&byte, 1};
  return ::preadv2(fd_.get(), &one, 1, static_cast<off_t>(offset), RWF_NOWAIT) >= 0 ||
         errno != EAGAIN;
}

// Returns how far it got. The caller reads the rest, and so reports any error.
size_t InputFile::read_direct(uint64_t offset, std::span<std::byte> out) const {
  size_t done = 0;
  // Disks commonly take any multiple of 512 bytes; one that does not refuses the read.
  if (offset % 512 == 0 && reinterpret_cast<uintptr_t>(out.data()) % 512 == 0) {
    const ssize_t got =
        ::pread(direct_.get(), out.data(), out.size() / 512 * 512, static_cast<off_t>(offset));
    if (got > 0) done = got;
  }
  // A disk fills a few huge pages much faster than many small ones.
  thread_local const Mapping bounce(kBounceBytes, MAP_PRIVATE | MAP_ANONYMOUS);
  [[maybe_unused]] thread_local const int advised =
      ::madvise(bounce.data(), bounce.size(), MADV_HUGEPAGE);
  while (done < out.size()) {
    const uint64_t lead = (offset + done) % kDirectAlignment;
    const uint64_t want =
        std::min(kBounceBytes, round_up(lead + out.size() - done, kDirectAlignment));
    const ssize_t got =
        ::pread(direct_.get(), bounce.data(), want, static_cast<off_t>(offset + done - lead));
    if (std::cmp_less_equal(got, lead)) break;
    const size_t useful = std::min<size_t>(got - lead, out.size() - done);
    std::memcpy(out.data() + done, bounce.data() + lead, useful);
    done += useful;
  }
  return done;
}

std::shared_ptr<Mapping> InputFile::map() const {
  return std::make_shared<Mapping>(stamp_.size, MAP_PRIVATE | MAP_NORESERVE, fd_.get());
}

}  // namespace torchrig::detail
