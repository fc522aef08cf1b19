#include "torchrig/comm/device_watch.h"

#include <iostream>

#include <c10/core/DeviceGuard.h>

#include "torchrig/core/text.h"

namespace torchrig::detail {

DeviceWatch::DeviceWatch(std::unique_ptr<Watch> watch, at::Device device)
    : watch_(std::move(watch)), thread_([this, device](const std::stop_token& stop) {
        try {
          const c10::DeviceGuard on_device(device);
          poll(stop);
        } catch (const std::exception& error) {
          std::cerr << concat("torchrig: ", reason(error), '\n');
          std::fflush(stdout);
          std::_Exit(1);
        }
      }) {}

void DeviceWatch::add(c10::intrusive_ptr<c10d::Work> work, const Call& call) {
  const std::scoped_lock lock(mutex_);
  // Work holds on to its tensors, so it is not left for the next poll.
  drop_finished();
  queue_.push_back({std::move(work), call, ++added_});
}

bool DeviceWatch::wait_for_all(std::chrono::seconds patience) {
  const auto end = std::chrono::steady_clock::now() + patience;
  while (true) {
    {
      const std::scoped_lock lock(mutex_);
      drop_finished();
      if (queue_.empty()) return true;
    }
    if (std::chrono::steady_clock::now() >= end) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void DeviceWatch::drop_finished() {
  while (!queue_.empty() && queue_.front().work->isCompleted() && !queue_.front().work->exception())
    queue_.pop_front();
}

void DeviceWatch::poll(const std::stop_token& stop) {
  std::unique_ptr<Watch::Wait> wait;
  int64_t waits_for = 0;
  while (true) {
    std::unique_lock lock(mutex_);
    never_notified_.wait_for(lock, stop, std::chrono::milliseconds(200), [] { return false; });
    if (stop.stop_requested()) return;
    drop_finished();
    if (queue_.empty()) continue;
    const Queued& oldest = queue_.front();
    if (std::exchange(waits_for, oldest.number) != oldest.number)
      wait = std::make_unique<Watch::Wait>(*watch_, oldest.call, oldest.number);
    const std::exception_ptr failure = oldest.work->exception();
    lock.unlock();
    try {
      if (failure) std::rethrow_exception(failure);
    } catch (const std::exception& error) {
      wait->connection_lost(reason(error));
    }
    wait->still_waiting();
  }
}

}  // namespace torchrig::detail
