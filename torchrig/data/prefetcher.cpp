#include "torchrig/data/prefetcher.h"

namespace torchrig::detail {

Prefetcher::Prefetcher(Make make, int64_t count, int workers, int ahead)
    : make_(std::move(make)), count_(count), workers_(workers), window_(int64_t{workers} * ahead) {
  for (int worker = 0; worker < workers; ++worker) {
    threads_.emplace_back([this, worker](const std::stop_token& stop) { work(stop, worker); });
  }
}

void Prefetcher::work(const std::stop_token& stop, int worker) {
  for (int64_t index = worker; index < count_; index += workers_) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, stop, [&] { return index < taken_ + window_; });
    if (stop.stop_requested()) return;
    lock.unlock();
    std::packaged_task<Item()> task([&] { return make_(worker, index); });
    task();
    lock.lock();
    ready_.emplace(index, task.get_future());
    changed_.notify_all();
  }
}

Prefetcher::Item Prefetcher::take() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return ready_.contains(taken_); });
  auto item = ready_.extract(taken_++);
  lock.unlock();
  changed_.notify_all();
  return item.mapped().get();
}

}  // namespace torchrig::detail
