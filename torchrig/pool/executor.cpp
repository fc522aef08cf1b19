#include "torchrig/pool/executor.h"

#include <ATen/Parallel.h>

#include "torchrig/core/debug.h"

namespace torchrig::detail {

Executor::Executor(int count) {
  for (int i = 0; i < count && !debug_mode(); ++i) {
    threads_.emplace_back([this](const std::stop_token& stop) { work(stop); });
  }
}

void Executor::run(const void* owner, bool concurrent, std::function<void()> task) {
  if (threads_.empty() || debug_mode()) {
    task();
    return;
  }
  const std::scoped_lock lock(mutex_);
  Queue& queue = queues_[owner];
  queue.is_concurrent = concurrent;
  queue.tasks.push_back(std::move(task));
  if (queue.tasks.size() == 1 && (concurrent || queue.running == 0)) turns_.push_back(owner);
  changed_.notify_one();
}

void Executor::work(const std::stop_token& stop) {
  at::init_num_threads();
  std::unique_lock lock(mutex_);
  while (changed_.wait(lock, stop, [&] { return !turns_.empty(); })) {
    const void* owner = turns_.front();
    turns_.pop_front();
    Queue& queue = queues_[owner];
    std::function<void()> task = std::move(queue.tasks.front());
    queue.tasks.pop_front();
    ++queue.running;
    if (queue.is_concurrent && !queue.tasks.empty()) turns_.push_back(owner);
    lock.unlock();
    task();
    lock.lock();
    if (--queue.running == 0 && queue.tasks.empty()) {
      queues_.erase(owner);
    } else if (!queue.is_concurrent) {
      turns_.push_back(owner);
    }
    // The task may have the owner's last handle, and another owner may then get its address.
    lock.unlock();
    task = nullptr;
    lock.lock();
  }
}

}  // namespace torchrig::detail
