#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "torchrig/core/scope.h"

namespace torchrig {

/// Shows on rank zero how a loop is getting on: its mean loss, samples a second and time left. On
/// a terminal that is a bar. In a log it is a plain line every ten seconds, and one at the end.
class Progress : detail::Immovable {
 public:
  [[nodiscard]] Progress(const std::string& label, int64_t steps);
  ~Progress();

  /// Counts a step, with its mean loss and the samples that all ranks together took.
  void update(double loss, int64_t samples);

 private:
  using Clock = std::chrono::steady_clock;
  void show(bool last);

  std::string label_;
  int64_t steps_;
  int64_t done_ = 0;
  int64_t samples_ = 0;
  double loss_sum_ = 0;
  bool on_terminal_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point shown_ = start_;
};

}  // namespace torchrig
