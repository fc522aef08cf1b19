#pragma once

#include <pthread.h>

#include "torchrig/core/posix.h"
#include "torchrig/server/protocol.h"

namespace torchrig::detail {

/// Note [The front and a worker]
/// They take turns. Each writes a message into memory that both map, and then sends its kind as a
/// byte over a socket.
///
///   Load {ids to drop, id, file, places} -> Done {} | Failed {status, text}
///   Run {id, may write, streams, places, inputs} -> Done {outputs} | Failed | Writes {}
///
/// "Places" has the offset of each region in the arena, or -1 where the worker must not read it.
/// During Run the worker may ask Need {regions}, which ends its use of those that it last asked
/// for, or Postpone {region}. The answer to both is Places.
enum class Message : uint8_t { None, Load, Run, Places, Done, Failed, Writes, Need, Postpone };

/// The descriptors that a worker is started with.
constexpr int kWorkerSocket = 3;
constexpr int kWorkerExchange = 4;
constexpr int kWorkerArena = 5;

class Exchange : Immovable {
 public:
  static constexpr size_t kBytes = size_t{1} << 30;

  struct Header {
    /// A robust mutex that the worker holds. The system frees it as soon as the worker starts to
    /// die, long before it has unmapped its memory and closed its socket.
    pthread_mutex_t life;
    std::atomic<bool> has_started_run;
    /// The signal of a crash.
    std::atomic<int> signal;
  };

  Exchange(Descriptor socket, int memory)
      : socket_(std::move(socket)), memory_(kBytes, MAP_SHARED, memory) {}

  Header& header() const { return *reinterpret_cast<Header*>(memory_.data()); }

  /// These throw Error if a message is too long, or damaged.
  void begin_message() { at_ = kStart; }
  void put(int64_t number);
  void put(std::string_view text);
  void put(const std::vector<int64_t>& numbers);
  void put(const TensorsByName& tensors);
  int64_t take_number();
  std::string take_text();
  std::vector<int64_t> take_numbers();
  TensorsByName take_tensors();

  void send(Message kind) const;
  /// None if the other side has gone, or at the deadline.
  Message receive(ServerClock::time_point deadline = ServerClock::time_point::max(),
                  int spins_for_us = 0);
  /// Makes receive() return None, on any thread.
  void hang_up() const;
  /// Gives back the memory that a long message took.
  void trim();

 private:
  static constexpr size_t kStart = 4096;

  std::span<std::byte> next(size_t bytes);
  void put_bytes(std::span<const std::byte> bytes);
  std::span<std::byte> take_bytes() { return next(take_number()); }

  Descriptor socket_;
  Mapping memory_;
  size_t at_ = kStart;
  size_t most_ = 0;
};

}  // namespace torchrig::detail
