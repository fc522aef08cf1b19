#pragma once

#include <list>
#include <map>

#include "torchrig/server/scheduling/request.h"

namespace torchrig::detail {

/// The sequences of all models: their states, and the steps that wait for an earlier one. It lets
/// one step of a sequence out at a time. The Scheduler owns it, under its mutex.
class Sequences {
 public:
  struct Usage {
    int64_t live = 0;
    int64_t bytes = 0;
  };

  explicit Sequences(int64_t most_bytes) : most_bytes_(most_bytes) {}

  /// Gives the step back, with its state, unless it must wait.
  std::optional<Request> enter(Request step, ServerClock::time_point now);
  /// For a step that cannot enter. The sequence ends after any steps that are under way, since a
  /// later one might not know of the gap.
  void skip(const Request& step);

  /// Throws a StatusError unless the step's sequence may have a state of that size.
  void make_room(const Request& step, int64_t bytes);
  /// These end a step that was let out, and give the next. A null state ends the sequence.
  std::optional<Request> advance(const Request& step, std::shared_ptr<const SequenceState> state,
                                 ServerClock::time_point now);
  /// The state stays as it was, for another try, unless later steps have been sent.
  std::optional<Request> fail(const Request& step, Status status, ServerClock::time_point now);

  void end_idle_ones(ServerClock::time_point now);
  std::map<std::string, Usage> usage_by_model() const;

 private:
  struct Sequence {
    bool has_expired(ServerClock::time_point now) const {
      return !is_busy && now - last_use > state->idle_time;
    }

    /// Not null unless it is busy.
    std::shared_ptr<const SequenceState> state;
    bool is_busy = false;
    /// An empty one ends the sequence.
    std::list<std::optional<Request>> waiting;
    int64_t charge = 0;
    ServerClock::time_point last_use;
  };
  /// By model and id.
  using Map = std::map<std::pair<std::string, std::string>, Sequence>;

  Map::iterator find(const Request& step);
  void charge(Sequence& sequence, int64_t bytes);
  static Request let_out(Sequence& sequence, Request step);

  int64_t most_bytes_;
  int64_t bytes_ = 0;
  Map all_;
};

}  // namespace torchrig::detail
