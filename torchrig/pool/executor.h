#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <vector>

#include "torchrig/core/scope.h"

namespace torchrig::detail {

/// Threads that stay up between tasks, with LibTorch's own threads started for each.
class Executor : Immovable {
 public:
  explicit Executor(int count);
  /// Finishes the tasks that are queued.
  ~Executor() = default;

  /// The owners of tasks take turns. Unless an owner is `concurrent`, it has one thread at a time.
  /// The task must not throw. In debug mode, or with no threads, it runs at once.
  void run(const void* owner, bool concurrent, std::function<void()> task);

 private:
  struct Queue {
    bool is_concurrent = false;
    std::deque<std::function<void()>> tasks;
    int running = 0;
  };

  void work(const std::stop_token& stop);

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::unordered_map<const void*, Queue> queues_;
  /// The owners that have a task that may start, each once.
  std::deque<const void*> turns_;
  std::vector<std::jthread> threads_;
};

}  // namespace torchrig::detail
