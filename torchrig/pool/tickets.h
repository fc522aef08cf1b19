#pragma once

#include "torchrig/pool/transfers.h"

namespace torchrig::detail {

/// The right to change which models have memory. Its holder may drop the pool's mutex to wait for
/// room, and nobody else takes that room meanwhile. It is given in the order of asking, so that
/// nobody starves. Tickets are made and destroyed under the pool's mutex.
class TicketQueue : Immovable {
 public:
  explicit TicketQueue(std::condition_variable& changed) : changed_(changed) {}

  bool is_empty() const { return serving_ == next_; }

  class Ticket : Immovable {
   public:
    Ticket(TicketQueue& queue, PoolLock& lock) : queue_(queue) {
      const uint64_t number = queue.next_++;
      queue.changed_.wait(lock, [&] { return queue.serving_ == number; });
    }
    ~Ticket() {
      ++queue_.serving_;
      queue_.changed_.notify_all();
    }

   private:
    TicketQueue& queue_;
  };

 private:
  std::condition_variable& changed_;
  uint64_t next_ = 0;
  uint64_t serving_ = 0;
};

}  // namespace torchrig::detail
