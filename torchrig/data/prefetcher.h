#pragma once

#include <condition_variable>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "torchrig/core/scope.h"

namespace torchrig::detail {

/// Makes items 0 to count - 1 on threads, a bounded number ahead, and hands them out in order.
/// One thread takes them, and an item's exception reaches that thread in its place.
class Prefetcher : Immovable {
 public:
  using Item = std::shared_ptr<void>;
  using Make = std::function<Item(int worker, int64_t index)>;

  Prefetcher(Make make, int64_t count, int workers, int ahead);

  /// The next item, or its exception.
  Item take();

 private:
  void work(const std::stop_token& stop, int worker);

  Make make_;
  int64_t count_;
  int workers_;
  int64_t window_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  int64_t taken_ = 0;
  std::map<int64_t, std::future<Item>> ready_;
  std::vector<std::jthread> threads_;
};

}  // namespace torchrig::detail
