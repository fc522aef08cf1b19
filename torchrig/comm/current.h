#pragma once

#include <memory>
#include <optional>

#include "torchrig/comm/launch_info.h"
#include "torchrig/comm/team.h"

// The one thing that is looked up and not passed: the world, as the default for calls that were
// given no communicator. Any thread may call these.
namespace torchrig::detail {

/// The world of this process, which is made if there is none. A `place` stands for the launcher's
/// variables, and needs that there is none.
std::shared_ptr<Team> open_world(const WorldOptions& options,
                                 const std::optional<LaunchInfo>& place = {});

/// The chosen team, or else the world. Null if that has one rank, or if there is no World in a job
/// of one. Throws, naming the `caller`, if there is none in a job of several.
std::shared_ptr<Team> team_or_world(const std::optional<Communicator>& chosen, const char* caller);

/// Whether this is rank 0 of the chosen team, or else of the job.
bool is_first_rank(const std::optional<Communicator>& chosen);

/// The World's device, or the CPU if there is no World.
at::Device current_device();
/// Whether the World's device is the CPU, or without a World whether there is no other.
bool works_on_cpu();

}  // namespace torchrig::detail
