#include "torchrig/comm/transports/running_work.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <mutex>

namespace torchrig::detail {
namespace {

struct RunningWork {
  std::mutex mutex;
  std::vector<c10::intrusive_ptr<c10d::Work>> all;
  std::optional<int> exit_status;
};

RunningWork& running_work() {
  static auto& running = *new RunningWork;
  return running;
}

// A library's statics go after those of its users, and before those of the libraries that it uses.
struct LastBeforeLibTorch {
  ~LastBeforeLibTorch() {
    RunningWork& running = running_work();
    // A forked child has none of the threads, and may have the mutex locked for good.
    const std::unique_lock lock(running.mutex, std::try_to_lock);
    if (!running.exit_status || (lock && std::ranges::all_of(running.all, [](const auto& work) {
                                   return work->isCompleted();
                                 })))
      return;
    std::cout.flush();
    std::clog.flush();
    static_cast<void>(std::fflush(nullptr));
    ::_exit(*running.exit_status);
  }
} last_before_libtorch;

}  // namespace

void note_running(const c10::intrusive_ptr<c10d::Work>& work) {
  [[maybe_unused]] static const int registered =
      ::on_exit([](int status, void* /*unused*/) { running_work().exit_status = status; }, nullptr);
  const std::scoped_lock lock(running_work().mutex);
  running_work().all.push_back(work);
}

void note_ended(const c10::intrusive_ptr<c10d::Work>& work) {
  const std::scoped_lock lock(running_work().mutex);
  std::erase(running_work().all, work);
}

}  // namespace torchrig::detail
