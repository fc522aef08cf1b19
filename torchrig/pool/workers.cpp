#include "torchrig/pool/workers.h"

#include <ATen/Parallel.h>

#include "torchrig/core/debug.h"

namespace torchrig::detail {

Workers::Workers(int count) {
  for (int i = 0; i < count && !debug_mode(); ++i) {
    threads_.emplace_back([this](const std::stop_token& stop) { work(stop); });
  }
}

void Workers::run(std::function<void()> task) {
  if (threads_.empty() || debug_mode()) {
    task();
    return;
  }
  const std::scoped_lock lock(mutex_);
  tasks_.push_back(std::move(task));
  changed_.notify_one();
}

void Workers::work(const std::stop_token& stop) {
  at::init_num_threads();
  std::unique_lock lock(mutex_);
  while (changed_.wait(lock, stop, [&] { return !tasks_.empty(); })) {
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    std::exchange(task, nullptr)();
    lock.lock();
  }
}

}  // namespace torchrig::detail
