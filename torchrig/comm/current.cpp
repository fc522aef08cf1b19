#include "torchrig/comm/current.h"

#include <mutex>

#include "torchrig/core/accelerator.h"
#include "torchrig/core/text.h"
#include "torchrig/core/warnings.h"

namespace torchrig::detail {
namespace {

struct CurrentWorld {
  std::mutex mutex;
  std::weak_ptr<Team> team;
};

CurrentWorld& current_world() {
  static CurrentWorld current;
  return current;
}

std::shared_ptr<Team> existing_world() {
  const std::scoped_lock lock(current_world().mutex);
  return current_world().team.lock();
}

}  // namespace

std::shared_ptr<Team> open_world(const WorldOptions& options,
                                 const std::optional<LaunchInfo>& place) {
  if (auto world = existing_world()) {
    if (place)
      fail("This process is in a world already. Free that world, and all that uses it, first.");
    return world;
  }
  const auto job = std::make_shared<Job>(place ? *place : read_launch_info(), options);
  RendezvousInfo rendezvous =
      job->launch.size > 1 ? run_rendezvous(job->launch, job->timeout) : RendezvousInfo{0, {0}};
  job->take_place(rendezvous.hosts, options);
  auto world = std::make_shared<Team>(job, std::move(rendezvous), nullptr);
  const std::scoped_lock lock(current_world().mutex);
  current_world().team = world;
  return world;
}

std::shared_ptr<Team> team_or_world(const std::optional<Communicator>& chosen, const char* caller) {
  auto team = chosen ? chosen->detail_team() : existing_world();
  if (!team && read_launch_info().size > 1) {
    fail(caller, " needs a World, since this process is one of several ranks. ",
         "Put `rig::World world;` at the start of main(), or in C create or join a world.");
  }
  return team && team->size() > 1 ? team : nullptr;
}

bool is_first_rank(const std::optional<Communicator>& chosen) {
  return chosen ? chosen->rank() == 0 : is_rank_zero();
}

at::Device current_device() {
  const auto world = existing_world();
  return world ? world->job().device : at::kCPU;
}

bool works_on_cpu() {
  const auto world = existing_world();
  return world ? world->job().device.is_cpu() : accelerator_count() == 0;
}

}  // namespace torchrig::detail
