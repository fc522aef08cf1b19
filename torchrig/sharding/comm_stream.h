#pragma once

#include <deque>

#include "torchrig/comm/team.h"
#include "torchrig/core/streams.h"

namespace torchrig::detail {

/// Runs a team's transfers beside the program's work, in the order of their starts, which is the
/// same on all ranks. On the CPU a thread does them, and on a device a stream.
///
/// On a device, the tensors that travel are made and freed on the program's stream. That is safe
/// because a transfer waits for that stream, and keeps its tensors until that stream has waited for
/// it in turn.
class CommStream : Immovable {
 public:
  using Body = std::function<void(Transport&, Waiter&)>;
  /// Counts transfers from 1.
  using Number = int64_t;

  /// Collective.
  explicit CommStream(Team& team) : team_(team.split(0)) {}
  ~CommStream();

  /// `body` must own all that it touches.
  Number start(const Call& call, at::Device device, Body body);
  /// For that transfer and all before it. Throws what they threw.
  void wait(Number number);
  /// For a rank that cannot start what the others have.
  void abandon(const std::string& cause) { team_->watch().abandon(cause); }
  void wait_for_all() { wait(started_); }

 private:
  struct Transfer {
    std::shared_future<at::Tensor> on_host = {};
    at::Device device = at::kCPU;
    Event on_device = nullptr;
    Body body = {};
  };

  std::shared_ptr<Team> team_;
  std::deque<Transfer> open_;
  Number started_ = 0;
};

}  // namespace torchrig::detail
