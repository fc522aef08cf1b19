#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "torchrig/core/scope.h"

namespace torchrig::detail {

/// Threads that stay up between tasks, with LibTorch's own threads started for each.
class Workers : Immovable {
 public:
  explicit Workers(int count);
  /// Finishes the tasks that are queued.
  ~Workers() = default;

  /// The task must not throw. In debug mode, or with no workers, it runs at once.
  void run(std::function<void()> task);

 private:
  void work(const std::stop_token& stop);

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<std::function<void()>> tasks_;
  std::vector<std::jthread> threads_;
};

}  // namespace torchrig::detail
