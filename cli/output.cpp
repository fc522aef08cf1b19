#include "cli/output.h"

#include <poll.h>
#include <unistd.h>

#include <climits>

#include "torchrig/core/text.h"

namespace torchrig::cli {

bool Output::write(std::string_view text) {
  while (!text.empty()) {
    if (pollfd writable{fd_, POLLOUT, 0}; ::poll(&writable, 1, 100) == 0) {
      if (keep_waiting_(last_progress_)) continue;
      return false;
    }
    // A pipe that has any room takes this much without blocking.
    const ssize_t put = ::write(fd_, text.data(), std::min<size_t>(text.size(), PIPE_BUF));
    if (put >= 0) {
      text.remove_prefix(put);
      last_progress_ = Clock::now();
    } else if (errno == EPIPE) {
      return false;
    } else if (errno != EINTR && errno != EAGAIN) {
      failure_ = detail::concat(detail::SystemCause());
      break;
    }
  }
  return true;
}

}  // namespace torchrig::cli
