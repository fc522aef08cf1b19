#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <string_view>

namespace torchrig::cli {

using Clock = std::chrono::steady_clock;

/// The launcher's stdout or stderr, which all ranks' relays write to.
class Output {
 public:
  /// While the reader is not reading, `keep_waiting` is called a few times a second, with the time
  /// of the last progress.
  Output(int fd, std::function<bool(Clock::time_point)> keep_waiting)
      : fd_(fd), keep_waiting_(std::move(keep_waiting)) {}

  int fd() const { return fd_; }

  /// False if nobody is reading any more. Any other failure loses the text, and is noted.
  bool write(std::string_view text);
  /// Why text was lost; empty if none was.
  const std::string& failure() const { return failure_; }

  /// The relay whose unfinished line was written last, if any, and since when it has been open.
  const void* open_line = nullptr;
  Clock::time_point opened;

 private:
  int fd_;
  std::function<bool(Clock::time_point)> keep_waiting_;
  Clock::time_point last_progress_ = Clock::now();
  std::string failure_;
};

}  // namespace torchrig::cli
