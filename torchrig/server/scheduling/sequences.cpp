#include "torchrig/server/scheduling/sequences.h"

// NOLINTBEGIN(*-unchecked-optional-access): each request here has a step.
namespace torchrig::detail {
namespace {

// With its bookkeeping, so that the limit bounds the number of sequences too.
int64_t charge_for(const Request& step, int64_t state_bytes) {
  return 1024 + std::ssize(step.step->id) + state_bytes;
}

}  // namespace

Sequences::Map::iterator Sequences::find(const Request& step) {
  return all_.find({step.model, step.step->id});
}

void Sequences::charge(Sequence& sequence, int64_t bytes) {
  bytes_ += bytes - std::exchange(sequence.charge, bytes);
}

Request Sequences::let_out(Sequence& sequence, Request step) {
  sequence.is_busy = true;
  step.state = sequence.state;
  if (step.state && step.version.empty()) step.version = step.state->version;
  return step;
}

std::optional<Request> Sequences::enter(Request step, ServerClock::time_point now) {
  Sequence& sequence = all_[{step.model, step.step->id}];
  if (sequence.is_busy) {
    sequence.waiting.emplace_back(std::move(step));
    return std::nullopt;
  }
  if (sequence.state && sequence.has_expired(now)) {
    sequence.state.reset();
    charge(sequence, 0);
  }
  return let_out(sequence, std::move(step));
}

void Sequences::skip(const Request& step) {
  const auto found = find(step);
  if (found == all_.end() || !found->second.is_busy || step.step->starts) return;
  auto& waiting = found->second.waiting;
  if (waiting.empty() || waiting.back()) waiting.emplace_back();
}

void Sequences::make_room(const Request& step, int64_t bytes) {
  Sequence& sequence = find(step)->second;
  const int64_t needed = std::max(sequence.charge, charge_for(step, bytes));
  if (bytes_ - sequence.charge + needed > most_bytes_) {
    throw StatusError(Status::Unavailable, "The sequence needs ", format_bytes(needed),
                      " for its state, but all sequences may have ", format_bytes(most_bytes_),
                      ", and have ", format_bytes(bytes_),
                      ". Try again when some have ended, or raise the server's --max-state.");
  }
  charge(sequence, needed);
}

std::optional<Request> Sequences::advance(const Request& step,
                                          std::shared_ptr<const SequenceState> state,
                                          ServerClock::time_point now) {
  const auto found = find(step);
  Sequence& sequence = found->second;
  for (; !sequence.waiting.empty() && !sequence.waiting.front(); sequence.waiting.pop_front())
    state.reset();
  charge(sequence, state ? charge_for(step, state->bytes()) : 0);
  if (state != sequence.state) sequence.last_use = now;
  sequence.state = std::move(state);
  sequence.is_busy = false;
  if (sequence.waiting.empty()) {
    if (!sequence.state) all_.erase(found);
    return std::nullopt;
  }
  Request next = std::move(*sequence.waiting.front());
  sequence.waiting.pop_front();
  return let_out(sequence, std::move(next));
}

std::optional<Request> Sequences::fail(const Request& step, Status status,
                                       ServerClock::time_point now) {
  const Sequence& sequence = find(step)->second;
  const auto& later = sequence.waiting;
  // A start that is refused was never a part of this sequence.
  const bool leaves_gap = status != Status::Conflict && !step.step->starts &&
                          std::ranges::any_of(later, [](const std::optional<Request>& each) {
                            return each && !each->step->starts;
                          });
  return advance(step, leaves_gap ? nullptr : sequence.state, now);
}

void Sequences::end_idle_ones(ServerClock::time_point now) {
  std::erase_if(all_, [&](const auto& entry) {
    const bool goes = entry.second.has_expired(now);
    if (goes) bytes_ -= entry.second.charge;
    return goes;
  });
}

std::map<std::string, Sequences::Usage> Sequences::usage_by_model() const {
  std::map<std::string, Usage> all;
  for (const auto& [key, sequence] : all_) {
    Usage& usage = all[key.first];
    usage.live += sequence.state ? 1 : 0;
    usage.bytes += sequence.charge;
  }
  return all;
}

}  // namespace torchrig::detail
// NOLINTEND(*-unchecked-optional-access)
