#include "cli/line_relay.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <termios.h>

#include <array>
#include <climits>
#include <cstdlib>

namespace torchrig::cli {
namespace {

// A longer line is passed on in parts.
constexpr size_t kLongestLine = 64 << 20;

}  // namespace

LineRelay::LineRelay(int destination, std::function<bool()> keep_waiting)
    : destination_(destination), keep_waiting_(std::move(keep_waiting)) {
  if (::isatty(destination) != 0) open_terminal();
  if (!is_terminal_) {
    std::array<int, 2> ends{};
    if (::pipe2(ends.data(), O_CLOEXEC) != 0) {
      detail::fail("Cannot make a pipe: ", detail::errno_text(),
                   ". Start fewer ranks, or raise `ulimit -n`.");
    }
    reader_ = detail::Descriptor(ends[0]);
    writer_ = detail::Descriptor(ends[1]);
  }
  ::fcntl(reader_.get(), F_SETFL, O_NONBLOCK);
}

void LineRelay::open_terminal() {
  reader_ = detail::Descriptor(::posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC));
  if (!reader_ || ::grantpt(reader_.get()) != 0 || ::unlockpt(reader_.get()) != 0) return;
  writer_ = detail::Descriptor(::open(::ptsname(reader_.get()), O_RDWR | O_NOCTTY | O_CLOEXEC));
  termios mode{};
  if (!writer_ || ::tcgetattr(writer_.get(), &mode) != 0) return;
  ::cfmakeraw(&mode);
  ::tcsetattr(writer_.get(), TCSANOW, &mode);
  if (winsize size{}; ::ioctl(destination_, TIOCGWINSZ, &size) == 0)
    ::ioctl(writer_.get(), TIOCSWINSZ, &size);
  is_terminal_ = true;
}

bool LineRelay::pump() {
  if (!reader_) return false;
  std::array<char, 65536> buffer{};
  const ssize_t got = ::read(reader_.get(), buffer.data(), buffer.size());
  if (got <= 0) {
    if (got == 0 || (errno != EAGAIN && errno != EINTR)) reader_ = {};
    return false;
  }
  const std::string_view text(buffer.data(), got);
  pending_ += text;
  if (const size_t end = text.find_last_of(is_terminal_ ? "\r\n" : "\n");
      end != std::string_view::npos) {
    emit(pending_.size() - text.size() + end + 1);
  } else if (pending_.size() >= kLongestLine) {
    emit(pending_.size());
  }
  return true;
}

void LineRelay::finish() {
  while (pump()) {
  }
  if (!pending_.empty()) pending_ += '\n';
  emit(pending_.size());
}

void LineRelay::emit(size_t count) {
  for (size_t done = 0; done < count;) {
    // A pipe that has any room takes this much without blocking.
    if (pollfd writable{destination_, POLLOUT, 0}; ::poll(&writable, 1, 100) == 0) {
      if (keep_waiting_()) continue;
      reader_ = {};
      break;
    }
    const ssize_t put =
        ::write(destination_, pending_.data() + done, std::min<size_t>(count - done, PIPE_BUF));
    if (put >= 0) {
      done += put;
    } else if (errno != EINTR && errno != EAGAIN) {
      // Our reader has gone, and the rank learns of that as it would without us.
      if (errno == EPIPE) reader_ = {};
      break;
    }
  }
  pending_.erase(0, count);
}

}  // namespace torchrig::cli
