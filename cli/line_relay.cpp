#include "cli/line_relay.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <termios.h>

#include <array>
#include <cstdlib>

namespace torchrig::cli {
namespace {

// A longer line is passed on in parts.
constexpr size_t kLongestLine = 64 << 20;
constexpr std::chrono::milliseconds kTimeToShowUnfinished{200};
constexpr std::chrono::milliseconds kTimeToFinishLine{2000};

}  // namespace

LineRelay::LineRelay(Output& output) : output_(output) {
  if (::isatty(output.fd()) != 0) open_terminal();
  if (!is_terminal_) {
    std::array<int, 2> ends{};
    if (::pipe2(ends.data(), O_CLOEXEC) != 0) {
      detail::fail("Cannot make a pipe: ", detail::SystemCause(),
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
  if (winsize size{}; ::ioctl(output_.fd(), TIOCGWINSZ, &size) == 0)
    ::ioctl(writer_.get(), TIOCSWINSZ, &size);
  is_terminal_ = true;
}

bool LineRelay::read() {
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
    whole_ = pending_.size() - text.size() + end + 1;
  }
  last_read_ = Clock::now();
  return true;
}

bool LineRelay::pump() {
  const bool got = read();
  const auto now = Clock::now();
  if (pending_.size() >= kLongestLine) {
    emit(whole_ > 0 ? whole_ : pending_.size());
  } else if (output_.open_line == nullptr || has_open_line() ||
             now - output_.opened >= kTimeToFinishLine) {
    emit(now - last_read_ >= kTimeToShowUnfinished ? pending_.size() : whole_);
  }
  return got;
}

void LineRelay::finish() {
  while (pump()) {
  }
  if (pending_.empty() ? has_open_line() : pending_.back() != '\n') pending_ += '\n';
  whole_ = pending_.size();
  emit(whole_);
}

void LineRelay::emit(size_t count) {
  if (count == 0) return;
  const bool breaks_in = output_.open_line != nullptr && !has_open_line();
  // If our reader has gone, the rank learns of that as it would without us.
  if (!output_.write(breaks_in ? "\n" : "") || !output_.write({pending_.data(), count}))
    reader_ = {};
  if (!has_open_line() || whole_ > 0) output_.opened = Clock::now();
  output_.open_line = count > whole_ ? this : nullptr;
  pending_.erase(0, count);
  whole_ = 0;
}

}  // namespace torchrig::cli
