#pragma once

#include <pthread.h>

#include "torchrig/core/posix.h"
#include "torchrig/server/workers/messages.h"

namespace torchrig::detail {

/// The descriptors that a worker is started with.
constexpr int kWorkerSocket = 3;
constexpr int kWorkerExchange = 4;
constexpr int kWorkerArena = 5;

/// One end of the way between the front and a worker. See Note [The front and a worker].
class Exchange : Immovable {
 public:
  static constexpr size_t kBytes = size_t{1} << 30;

  struct Header {
    /// A robust mutex that the worker holds. The system frees it as soon as the worker starts to
    /// die, long before it has unmapped its memory and closed its socket.
    pthread_mutex_t life;
    /// Whether the worker has begun the latest Load or Run.
    std::atomic<bool> has_started;
    /// The signal of a crash.
    std::atomic<int> signal;
  };

  Exchange(Descriptor socket, int memory)
      : socket_(std::move(socket)), memory_(kBytes, MAP_SHARED, memory) {}

  Header& header() const { return *reinterpret_cast<Header*>(memory_.data()); }

  /// Throws a StatusError, and sends nothing, if the message is too long.
  void send(message::Any message);
  /// Empty if the other side has gone, or at the deadline. Throws Error for a damaged one.
  std::optional<message::Any> receive(
      ServerClock::time_point deadline = ServerClock::time_point::max(), int spins_for_us = 0);
  /// Makes receive() return nothing, on any thread.
  void hang_up() const;
  /// Gives back the memory that a long message took.
  void trim();

 private:
  bool wait(ServerClock::time_point deadline, int spins_for_us) const;

  Descriptor socket_;
  Mapping memory_;
  size_t most_ = 0;
  ServerClock::time_point next_trim_;
};

}  // namespace torchrig::detail
