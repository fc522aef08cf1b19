#pragma once

#include <chrono>
#include <string>
#include <vector>

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "torchrig/comm/launch_info.h"
#include "torchrig/core/posix.h"

namespace torchrig::detail {

using StorePtr = c10::intrusive_ptr<c10d::Store>;

/// A store that a team's ranks have all reached.
struct RendezvousPoint {
  StorePtr store;       ///< Holds no key of any earlier attempt.
  std::string address;  ///< Numeric, so that a running job needs no name server.
  int port = 0;
  std::string name = {};  ///< For messages: "rank 0 at node1".
  bool is_served_here = false;
};

/// What a team's ranks know of each other before they connect. The vectors have an entry a rank.
struct RendezvousInfo {
  int rank = 0;
  std::vector<int> world_ranks = {};
  std::vector<std::string> hosts = {};  ///< Each rank's host_identity().
  std::string own_address = {};         ///< Where the other ranks can reach this one.
  RendezvousPoint point = {};
};

/// Listens on a free port, which it returns, until this process starts a job there as rank 0. So
/// the port can be sent to the other ranks, and no other program takes it meanwhile.
int reserve_port(const std::string& address);

/// Waits for all ranks of the job. Throws at the time-out with those that are missing.
RendezvousInfo run_rendezvous(const LaunchInfo& info, std::chrono::milliseconds timeout);

/// Connects to a store, which with a `listener` it also serves. It blocks while the store's host is
/// stopped, so call it through start_abandonable().
StorePtr open_store(const std::string& address, int port, Descriptor listener,
                    std::chrono::milliseconds timeout);

/// "rank 1" or "ranks 1, 3"
std::string name_ranks(const std::vector<int>& ranks);

}  // namespace torchrig::detail
