#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>

#include "torchrig/core/posix.h"
#include "torchrig/core/text.h"

namespace torchrig::detail {

/// Limits on what a file may ask of us, whatever its format.
constexpr uint64_t kMaxHeaderBytes = 100'000'000;
constexpr size_t kMaxNesting = 256;
constexpr size_t kMaxDimensions = 64;

template <typename... Parts>
[[noreturn]] void fail_on(const std::filesystem::path& path, const Parts&... parts) {
  fail_as(Error::Kind::File, escape(path.string()), ": ", parts...);
}

/// `what` is such as "plan". This is not damage: passing over the file would lose newer work.
[[noreturn]] inline void fail_as_newer(const std::filesystem::path& path, const char* what) {
  fail_as(Error::Kind::NewerFormat, escape(path.string()), ": a newer torchrig wrote this ", what,
          ". Upgrade torchrig to read it.");
}

/// What the path means now, for a class that keeps it while the program may change its directory.
inline std::filesystem::path anchored(const std::filesystem::path& path) {
  return path.empty() ? path : std::filesystem::absolute(path);
}

/// Tells one version of a file from another.
struct FileStamp {
  /// All zeros unless it is a regular file.
  static FileStamp of(const std::filesystem::path& path);
  static FileStamp of(int descriptor);

  explicit operator bool() const { return inode != 0; }
  bool operator==(const FileStamp& other) const = default;
  /// The time since its last change.
  std::chrono::nanoseconds age() const {
    return std::chrono::system_clock::now().time_since_epoch() -
           std::chrono::nanoseconds(changed_ns);
  }
  bool is_same_file(const FileStamp& other) const {
    return device == other.device && inode == other.inode;
  }

  uint64_t device = 0;
  uint64_t inode = 0;
  uint64_t size = 0;
  int64_t modified_ns = 0;
  /// No program can set this time back, as `cp -p` does the other. But a new name moves it too.
  int64_t changed_ns = 0;
  uint64_t links = 0;
};

/// A regular file that any thread may read. It stays the same file if its name is given to another.
class InputFile {
 public:
  explicit InputFile(std::filesystem::path path);

  /// As it was given, for messages.
  const std::filesystem::path& path() const { return path_; }
  /// For opening it, or a file beside it, later.
  const std::filesystem::path& anchored_path() const { return anchored_path_; }
  uint64_t size() const { return stamp_.size; }
  const FileStamp& stamp() const { return stamp_; }
  int descriptor() const { return fd_.get(); }

  /// Throws unless the file holds `size` bytes from `offset` on.
  void require(uint64_t offset, uint64_t size) const;

  void read(uint64_t offset, std::span<std::byte> out) const;
  std::string read(uint64_t offset, uint64_t size) const;

  /// Starts to bring a range into the page cache, so that several reads can be under way at once.
  void will_read(uint64_t offset, uint64_t size) const;

  /// Like read(), but where the range is not in the page cache, it goes around the cache.
  void read_once(uint64_t offset, std::span<std::byte> out) const;

  /// A new private mapping of the whole file.
  std::shared_ptr<Mapping> map() const;

  /// Whether the range seems to be in the page cache.
  bool is_cached(uint64_t offset, uint64_t size) const;

  /// Whether the file may have been written to since it was opened. A chmod() counts too.
  bool has_changed() const;
  /// Whether its size or its time of writing show that it has.
  bool was_written() const;
  /// Throws if so: what was read since may belong to another version.
  void require_unchanged() const;

  /// Gives up its descriptors until wake(), which opens its name again. If that is another file by
  /// then, this one counts as changed. No other thread may use it during these.
  void rest() const;
  void wake() const;

 private:
  void open_direct() const;
  bool has_page_at(uint64_t offset) const;
  size_t read_direct(uint64_t offset, std::span<std::byte> out) const;

  std::filesystem::path path_;
  std::filesystem::path anchored_path_;
  mutable Descriptor fd_;
  FileStamp stamp_;
  mutable std::atomic<uint64_t> small_reads_ = 0;
  mutable std::atomic<uint64_t> samples_ = 0;
  mutable std::mutex comparing_;
  mutable FileStamp last_seen_;
  mutable std::mutex opening_;
  mutable Descriptor direct_;
  mutable std::shared_ptr<Mapping> residency_;
};

/// A file that appears under its name, whole and synced, at commit(), or else not at all.
class AtomicFile : Immovable {
 public:
  explicit AtomicFile(std::filesystem::path path);
  ~AtomicFile();

  const std::filesystem::path& path() const { return path_; }
  void write(std::span<const std::byte> bytes);
  void write(std::string_view text) { write(std::as_bytes(std::span(text))); }
  void commit() { commit_as(path_); }
  /// Under another name in the same folder.
  void commit_as(const std::filesystem::path& name);

  uint64_t size() const { return size_; }

 private:
  [[noreturn]] void fail_to(const char* verb) const;

  std::filesystem::path path_;
  std::filesystem::path temporary_;
  Descriptor fd_;
  bool named_ = false;
  uint64_t size_ = 0;
  uint64_t flushed_ = 0;
};

/// Makes the folder's list of names durable.
void sync_folder(const std::filesystem::path& folder);

}  // namespace torchrig::detail
