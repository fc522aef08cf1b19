#pragma once

#include <condition_variable>
#include <deque>
#include <thread>

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "torchrig/comm/watch.h"

namespace torchrig::detail {

/// Polls one backend's queued collectives, on a thread of its own, and finds out why one does not
/// end. It then prints the cause and ends the process with status 1: the program's thread may be
/// waiting for the device where no exception can reach it, and freeing it by an abort would let it
/// go on with values that never arrived.
class DeviceWatch : Immovable {
 public:
  DeviceWatch(std::unique_ptr<Watch> watch, at::Device device);

  /// All ranks add their work in the same order.
  void add(c10::intrusive_ptr<c10d::Work> work, const Call& call);
  /// False if some work has not ended after that time.
  bool wait_for_all(std::chrono::seconds patience = std::chrono::years(1));

 private:
  struct Queued {
    c10::intrusive_ptr<c10d::Work> work;
    Call call;
    int64_t number;
  };

  void drop_finished();
  void poll(const std::stop_token& stop);

  std::unique_ptr<Watch> watch_;
  std::mutex mutex_;
  std::condition_variable_any never_notified_;
  std::deque<Queued> queue_;
  int64_t added_ = 0;
  std::jthread thread_;
};

}  // namespace torchrig::detail
