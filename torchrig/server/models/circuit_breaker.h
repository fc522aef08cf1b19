#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "torchrig/server/scheduling/status.h"

namespace torchrig::detail {

/// Counts the workers that one model has lost. It opens after three faults in five minutes, or five
/// losses of any kind in a row, as when each runs out of memory. Any thread may call it.
class CircuitBreaker {
 public:
  /// A call has ended, or lasted its whole time, with its worker alive.
  void record_survival() { in_a_row_ = 0; }

  void record_loss(bool is_its_fault) {
    const std::scoped_lock lock(mutex_);
    const auto now = ServerClock::now();
    if (is_its_fault) faults_.push_back(now);
    std::erase_if(faults_, [&](auto moment) { return now - moment > kMemory; });
    if (++in_a_row_ >= 5 || faults_.size() >= 3) open_until_ = now + kMemory;
  }

  bool is_open() const { return ServerClock::now() < open_until_.load(); }

 private:
  static constexpr std::chrono::minutes kMemory{5};

  std::mutex mutex_;
  std::vector<ServerClock::time_point> faults_;
  std::atomic<int> in_a_row_ = 0;
  std::atomic<ServerClock::time_point> open_until_ = ServerClock::time_point();
};

}  // namespace torchrig::detail
