#pragma once

#include <chrono>
#include <future>
#include <string>
#include <thread>
#include <vector>

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "torchrig/distributed/launch_info.h"

namespace torchrig::detail {

using StorePtr = c10::intrusive_ptr<c10d::Store>;

struct Meeting {
  StorePtr store;                  ///< Holds no key of any earlier attempt.
  std::vector<std::string> hosts;  ///< Each rank's host_identity().
  std::string own_address;         ///< Where the other ranks can reach this one.
  std::string store_address;       ///< Numeric, so that a running job needs no name server.
};

/// Waits for all ranks. Throws at the time-out with those that are missing.
Meeting meet(const LaunchInfo& info, std::chrono::milliseconds timeout);

/// Runs a call to the store on a thread that can be abandoned, since such a call blocks for as
/// long as the store's host is stopped. `function` must own all that it uses.
template <typename Function>
auto start_abandonable(Function function) {
  std::packaged_task<decltype(function())()> task(std::move(function));
  auto future = task.get_future();
  std::thread(std::move(task)).detach();
  return future;
}

/// "rank 1" or "ranks 1, 3"
std::string name_ranks(const std::vector<int>& ranks);

}  // namespace torchrig::detail
