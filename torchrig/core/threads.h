#pragma once

#include <csignal>
#include <future>
#include <thread>
#include <utility>

namespace torchrig::detail {

/// Runs `function` on a thread that can be abandoned, for a call that blocks for as long as another
/// process is stopped. `function` must own all that it uses, and is destroyed before its result is
/// ready.
template <typename Function>
auto start_abandonable(Function function) {
  std::packaged_task<decltype(function())()> task([held = std::move(function)]() mutable {
    Function own = std::move(held);
    return own();
  });
  auto future = task.get_future();
  std::thread(std::move(task)).detach();
  return future;
}

/// Gloo's write to a rank that has died raises SIGPIPE, which would end this one without a word.
/// This blocks it on a thread of ours, and on those that it starts. The program's keep their masks.
inline void block_broken_pipe_signal() {
  sigset_t broken_pipe;
  ::sigemptyset(&broken_pipe);
  ::sigaddset(&broken_pipe, SIGPIPE);
  ::pthread_sigmask(SIG_BLOCK, &broken_pipe, nullptr);
}

}  // namespace torchrig::detail
