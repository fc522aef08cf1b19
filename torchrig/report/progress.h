#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "torchrig/comm/communicator.h"
#include "torchrig/core/scope.h"

#pragma GCC visibility push(default)
namespace torchrig {

/// Shows on rank zero, of the world or of `ranks`, how a loop is getting on: its mean loss, samples
/// a second and time left. On a terminal that is a bar. In a log it is a plain line every ten
/// seconds, and one at the end.
class Progress : detail::Immovable {
 public:
  [[nodiscard]] Progress(const std::string& label, int64_t steps,
                         const std::optional<Communicator>& ranks = {});
  ~Progress();

  /// Counts a step, with its mean loss and the samples that all ranks together took.
  void update(double loss, int64_t samples);
  /// The same without waiting for the loss's device. What is shown may be some steps old.
  void update(const at::Tensor& loss, int64_t samples);

 private:
  using Clock = std::chrono::steady_clock;
  struct Reading;
  void count(int64_t samples);
  std::unique_ptr<Reading> read() const;
  void show(const Reading& reading, bool last);

  std::string label_;
  int64_t steps_;
  int64_t done_ = 0;
  int64_t samples_ = 0;
  /// Of the losses that were numbers, and of those that were tensors.
  double loss_sum_ = 0;
  at::Tensor tensor_sum_;
  std::unique_ptr<Reading> awaited_;
  bool is_shown_;
  bool on_terminal_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point shown_ = start_;
};

}  // namespace torchrig
#pragma GCC visibility pop
