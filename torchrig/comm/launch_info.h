#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace torchrig::detail {

constexpr int64_t kMaxRanks = 1 << 20;

/// What the launcher's variables say.
struct LaunchInfo {
  std::string launcher = "none";
  int rank = 0;
  int size = 1;
  /// None where the launcher does not say, until the ranks have met.
  std::optional<int> local_rank = 0;
  std::string address = {};  ///< Of the store where the ranks meet.
  int port = 0;
  bool launcher_hosts_store = false;
  /// Whether the launcher may show each rank only devices of its own, numbered from 0.
  bool may_bind_devices = false;
};

/// Reads torchrun's variables, or else Open MPI's, MPICH's or SLURM's: an inner launcher comes
/// first. Throws under a launcher that it knows but cannot join.
LaunchInfo read_launch_info();

/// The first host of a SLURM host list such as "node[01-04,07],gpu3".
std::string first_slurm_host(const std::string& list, const char* variable);

bool is_loopback(const std::string& address);

}  // namespace torchrig::detail
