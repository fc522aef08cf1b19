#pragma once

#include <chrono>
#include <future>
#include <optional>

#include "torchrig/core/scope.h"
#include "torchrig/distributed/backends/transport.h"
#include "torchrig/distributed/rendezvous.h"

namespace torchrig::detail {

/// Turns a collective that does not end into an error with its cause. Calls are numbered alike on
/// all ranks. A rank that has waited for a second posts its call in the store and reads the
/// others', so a healthy job sends nothing.
class Watch : Immovable {
 public:
  Watch(const LaunchInfo& info, const Meeting& meeting, std::chrono::milliseconds timeout)
      : info_(info),
        store_(meeting.store),
        store_address_(meeting.store_address),
        timeout_(timeout) {}

  /// One call. After a failure, every later call throws at once.
  class Wait : public Waiter {
   public:
    Wait(Watch& watch, const Call& call);
    void still_waiting() override;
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

  LaunchInfo info_;
  StorePtr store_;
  std::string store_address_;
  std::chrono::milliseconds timeout_;
  int64_t calls_ = 0;
  std::string failure_;
  bool store_is_gone_ = false;
  std::future<std::vector<Post>> posts_;
};

}  // namespace torchrig::detail
