#pragma once

#include <chrono>
#include <future>
#include <mutex>
#include <optional>

#include "torchrig/comm/rendezvous.h"
#include "torchrig/comm/transports/transport.h"
#include "torchrig/core/scope.h"

namespace torchrig::detail {

/// Turns a team's call that does not end into an error with its cause. Collectives are numbered
/// alike on all ranks. A rank that has waited for a second posts its call in the store and reads
/// the others', so a healthy job sends nothing.
///
/// One Wait exists at a time. wait_for_peer() may run beside it, on any thread.
class Watch : Immovable {
 public:
  Watch(RendezvousInfo rendezvous, std::chrono::milliseconds timeout)
      : rendezvous_(std::move(rendezvous)), timeout_(timeout) {}

  /// Waits for a message to or from one rank. Messages have no numbers, as most ranks never see
  /// them.
  void wait_for_peer(const std::shared_future<at::Tensor>& message, const Call& call, int peer);

  /// Fails the team for a cause outside its calls, and tells the other ranks. Any thread may.
  void abandon(const std::string& cause);

  /// Throws if an earlier call has failed.
  void require_health() const;
  bool has_failed() const;

  /// For calls of the same ranks that are numbered apart from these, with keys in `store`.
  std::unique_ptr<Watch> another(StorePtr store) const;

  /// One collective. After a failure, every later call throws at once.
  class Wait : public Waiter {
   public:
    Wait(Watch& watch, const Call& call) : Wait(watch, call, ++watch.calls_) {}
    /// For a caller that keeps the count, since it waits for only some of its calls.
    Wait(Watch& watch, const Call& call, int64_t number);
    void still_waiting() override;
    void look_for_cause() override;
    [[noreturn]] void give_up(const std::string& message) override;
    [[noreturn]] void connection_lost(const std::string& symptom) override;

   private:
    using Clock = std::chrono::steady_clock;
    void look(std::chrono::milliseconds patience);
    std::string blame(const char* what_happened) const;

    Watch& watch_;
    int64_t number_;
    Clock::time_point start_ = Clock::now();
    Clock::time_point last_look_ = start_;
    std::optional<Clock::time_point> last_answer_;
    std::vector<int> missing_;
  };

 private:
  struct Post {
    int64_t number = 0;  ///< Negative for a rank that has failed.
    std::string text;
  };
  std::future<std::vector<Post>> exchange(const Post& own) const;

  int own_world_rank() const { return rendezvous_.world_ranks[rendezvous_.rank]; }
  std::string timed_out_in(const Call& call) const;
  void note_failure(const std::string& message);

  RendezvousInfo rendezvous_;
  std::chrono::milliseconds timeout_;
  int64_t calls_ = 0;
  mutable std::mutex failure_mutex_;
  std::string failure_;
  bool store_is_gone_ = false;
  std::future<std::vector<Post>> posts_;
};

}  // namespace torchrig::detail
