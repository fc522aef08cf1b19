#include "torchrig/report/progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <iostream>

#include <ATen/ATen.h>

#include "torchrig/comm/current.h"
#include "torchrig/core/environment.h"
#include "torchrig/core/streams.h"
#include "torchrig/core/text.h"
#include "torchrig/core/warnings.h"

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

// The sums of the losses after some step.
struct Progress::Reading {
  int64_t samples;
  double of_numbers;
  detail::LateCopy of_tensors;
};

Progress::Progress(const std::string& label, int64_t steps,
                   const std::optional<Communicator>& ranks)
    : label_(detail::escape(label)),
      steps_(steps),
      is_shown_(detail::is_first_rank(ranks)),
      on_terminal_(::isatty(STDOUT_FILENO) != 0 && detail::env_text("TERM") != "dumb") {}

Progress::~Progress() {
  try {
    if (done_ > 0 && is_shown_) show(*read(), true);
  } catch (const std::exception& error) {
    warn("The loss could not be read. " + detail::reason(error));
  }
}

void Progress::update(double loss, int64_t samples) {
  loss_sum_ += loss * static_cast<double>(samples);
  count(samples);
}

void Progress::update(const at::Tensor& loss, int64_t samples) {
  if (!loss.defined() || loss.numel() != 1)
    detail::fail("Progress::update needs one value, the batch's mean loss.");
  if (is_shown_) {
    const at::Tensor term = loss.detach().to(at::kDouble).reshape({}) * samples;
    tensor_sum_ = tensor_sum_.defined() ? tensor_sum_ + term : term;
  }
  count(samples);
}

void Progress::count(int64_t samples) {
  ++done_;
  samples_ += samples;
  if (!is_shown_) return;
  const auto interval = std::chrono::milliseconds(on_terminal_ ? 100 : 10'000);
  if (!awaited_ && (Clock::now() - shown_ >= interval || (on_terminal_ && done_ == 1)))
    awaited_ = read();
  if (awaited_ && awaited_->of_tensors.has_arrived())
    show(*std::exchange(awaited_, nullptr), false);
}

std::unique_ptr<Progress::Reading> Progress::read() const {
  return std::make_unique<Reading>(Reading{
      samples_, loss_sum_, detail::LateCopy(tensor_sum_.defined() ? tensor_sum_ : at::zeros({}))});
}

void Progress::show(const Reading& reading, bool last) {
  const double loss = (reading.of_numbers + reading.of_tensors.get().item<double>()) /
                      static_cast<double>(std::max<int64_t>(1, reading.samples));
  shown_ = Clock::now();
  const double elapsed = std::max(1e-9, std::chrono::duration<double>(shown_ - start_).count());
  const double fraction = static_cast<double>(done_) / static_cast<double>(std::max(steps_, done_));
  const auto samples = static_cast<double>(samples_);
  const std::string figures = detail::concat(
      done_, '/', steps_, "  loss ", std::fixed, std::setprecision(4), loss, "  ",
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
