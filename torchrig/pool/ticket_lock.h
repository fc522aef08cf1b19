#pragma once

#include "torchrig/pool/transfers.h"

namespace torchrig::detail {

/// The right to change which models have memory. Its holder may drop the pool's mutex to wait for
/// room, and nobody else takes that room meanwhile. It is given in the order of asking, so that
/// nobody starves. Tickets are made and destroyed under the pool's mutex.
class TicketLock : Immovable {
 public:
  explicit TicketLock(std::condition_variable& changed) : changed_(changed) {}

  bool is_free() const { return serving_ == next_; }

  class Ticket : Immovable {
   public:
    Ticket(TicketLock& owner, PoolLock& lock) : owner_(owner) {
      const uint64_t number = owner.next_++;
      owner.changed_.wait(lock, [&] { return owner.serving_ == number; });
    }
    ~Ticket() {
      ++owner_.serving_;
      owner_.changed_.notify_all();
    }

   private:
    TicketLock& owner_;
  };

 private:
  std::condition_variable& changed_;
  uint64_t next_ = 0;
  uint64_t serving_ = 0;
};

}  // namespace torchrig::detail
