#include "torchrig/report/progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <iostream>

#include "torchrig/comm/current.h"
#include "torchrig/core/environment.h"
#include "torchrig/core/text.h"

namespace torchrig {
namespace {

std::string clock_text(double seconds) {
  const int64_t whole = std::llround(seconds);
  const auto two_digits = [](int64_t n) {
    return detail::concat(std::setw(2), std::setfill('0'), n);
  };
  if (whole < 3600) return detail::concat(whole / 60, ':', two_digits(whole % 60));
  return detail::concat(whole / 3600, ':', two_digits(whole / 60 % 60), ':',
                        two_digits(whole % 60));
}

int64_t terminal_width() {
  winsize size{};
  return ::ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

Progress::Progress(const std::string& label, int64_t steps,
                   const std::optional<Communicator>& ranks)
    : label_(detail::escape(label)),
      steps_(steps),
      is_shown_(detail::is_first_rank(ranks)),
      on_terminal_(::isatty(STDOUT_FILENO) != 0 && detail::env_text("TERM") != "dumb") {}

Progress::~Progress() {
  if (done_ > 0) show(true);
}

void Progress::update(double loss, int64_t samples) {
  ++done_;
  samples_ += samples;
  loss_sum_ += loss * static_cast<double>(samples);
  const auto interval = std::chrono::milliseconds(on_terminal_ ? 100 : 10'000);
  if (Clock::now() - shown_ >= interval || (on_terminal_ && done_ == 1)) show(false);
}

void Progress::show(bool last) {
  shown_ = Clock::now();
  if (!is_shown_) return;
  const double elapsed = std::max(1e-9, std::chrono::duration<double>(shown_ - start_).count());
  const double fraction = static_cast<double>(done_) / static_cast<double>(std::max(steps_, done_));
  const auto samples = static_cast<double>(samples_);
  const std::string figures = detail::concat(
      done_, '/', steps_, "  loss ", std::fixed, std::setprecision(4),
      loss_sum_ / std::max(1.0, samples), "  ",
      detail::format_count(std::llround(samples / elapsed)), " samples/s  ",
      last ? clock_text(elapsed) : clock_text((elapsed / fraction) - elapsed) + " left");
  if (!on_terminal_) {
    std::cout << label_ + "  " + figures + '\n' << std::flush;
    return;
  }
  const int64_t width = terminal_width();
  const int64_t cells = std::clamp<int64_t>(width - std::ssize(label_) - 58, 0, 30);
  const auto filled = static_cast<int64_t>(fraction * static_cast<double>(cells));
  const std::string bar =
      cells < 5 ? "" : '[' + std::string(filled, '#') + std::string(cells - filled, '.') + "] ";
  std::cout << (label_ + ' ' + bar + figures).substr(0, width - 1) + "\x1b[K" + (last ? '\n' : '\r')
            << std::flush;
}

}  // namespace torchrig
