#include "torchrig/parallel/registry.h"

#include <mutex>
#include <unordered_map>

#include <ATen/ATen.h>

#include "torchrig/core/share.h"
#include "torchrig/core/tensors.h"
#include "torchrig/core/text.h"
#include "torchrig/parallel/replica.h"

namespace torchrig::detail {
namespace {

struct Registry {
  std::mutex mutex;
  std::atomic<int64_t> next_number = 0;
  std::vector<std::weak_ptr<Replica>> replicas;
  std::unordered_multimap<const void*, const Claim*> claims;
  std::unordered_map<const void*, TensorIdentity> rank_local;
  size_t next_sweep = 64;
};

Registry& registry() {
  static auto& instance = *new Registry;
  return instance;
}

}  // namespace

int64_t agree_on_replica_number(Team& team) {
  int64_t number = registry().next_number;
  if (team.size() > 1)
    team.all_reduce("make_ddp", at::from_blob(&number, {1}, at::kLong), Reduce::Max, true);
  registry().next_number = number + 1;
  return number;
}

void register_replica(const std::shared_ptr<Replica>& replica) {
  const std::scoped_lock lock(registry().mutex);
  std::erase_if(registry().replicas, [](const auto& weak) { return weak.expired(); });
  registry().replicas.push_back(replica);
}

std::vector<std::shared_ptr<Replica>> live_replicas() {
  std::vector<std::shared_ptr<Replica>> live;
  const std::scoped_lock lock(registry().mutex);
  for (const auto& weak : registry().replicas) {
    if (auto replica = weak.lock()) live.push_back(std::move(replica));
  }
  return live;
}

std::vector<std::shared_ptr<Replica>> replicas_on(const Team& team) {
  auto replicas = live_replicas();
  std::erase_if(replicas, [&](const auto& replica) { return replica->team().get() != &team; });
  return replicas;
}

std::shared_ptr<Replica> replica_of(at::TensorList parameters) {
  std::shared_ptr<Replica> first;
  for (const auto& replica : live_replicas()) {
    if ((first && replica->team() == first->team()) || !replica->has_any(parameters)) continue;
    if (first) {
      fail(
          "These parameters belong to models that were wrapped on different communicators. Give "
          "each communicator's models an optimizer of their own.");
    }
    first = replica;
  }
  return first;
}

void require_replicated_on(const Team& ranks, at::TensorList parameters, const char* cure) {
  const auto refuse = [&](const char* how, const auto& team) {
    fail("These parameters are ", how, " among ", name_ranks(team.world_ranks()), ", not among ",
         name_ranks(ranks.world_ranks()), ". ", cure);
  };
  for (const auto& replica : live_replicas()) {
    const Team& team = *replica->team();
    if (replica->has_any(parameters) &&
        !std::ranges::includes(team.world_ranks(), ranks.world_ranks()))
      refuse("kept equal", team);
  }
  for (const at::Tensor& parameter : parameters) {
    const Team* team = Claim::team_of(parameter);
    if (team != nullptr && team->world_ranks() != ranks.world_ranks()) refuse("sharded", *team);
    const auto share = Share::of(parameter);
    if (share && share->holders()->world_ranks() != ranks.world_ranks())
      refuse("fully sharded", *share->holders());
  }
}

void set_rank_local(const at::Tensor& tensor) {
  Registry& all = registry();
  const std::scoped_lock lock(all.mutex);
  if (all.rank_local.size() >= all.next_sweep) {
    std::erase_if(all.rank_local, [](const auto& entry) { return entry.second.has_gone(); });
    all.next_sweep = 64 + (2 * all.rank_local.size());
  }
  all.rank_local.emplace(tensor.unsafeGetTensorImpl(), tensor);
}

bool is_rank_local(const at::Tensor& tensor) {
  const std::scoped_lock lock(registry().mutex);
  return registry().rank_local.contains(tensor.unsafeGetTensorImpl());
}

void require_not_rank_local(const at::Tensor& tensor, const char* user) {
  if (is_rank_local(tensor)) {
    fail("A tensor of shape ", tensor.sizes(), " was given to mark_rank_local(), but ", user,
         " would make it equal on all ranks. Keep it apart from that.");
  }
}

Claim::Claim(const Team& team, std::vector<at::Tensor> parameters)
    : team_(team), parameters_(std::move(parameters)) {
  const std::scoped_lock lock(registry().mutex);
  for (const at::Tensor& p : parameters_) registry().claims.emplace(p.unsafeGetTensorImpl(), this);
}

Claim::~Claim() {
  const std::scoped_lock lock(registry().mutex);
  std::erase_if(registry().claims, [&](const auto& entry) { return entry.second == this; });
}

const Team* Claim::team_of(const at::Tensor& parameter) {
  const std::scoped_lock lock(registry().mutex);
  const auto found = registry().claims.find(parameter.unsafeGetTensorImpl());
  return found != registry().claims.end() ? &found->second->team_ : nullptr;
}

void Claim::clear_gradients(const Team& team) {
  const std::scoped_lock lock(registry().mutex);
  for (const auto& [parameter, claim] : registry().claims) {
    if (&claim->team_ != &team || parameter != claim->parameters_[0].unsafeGetTensorImpl())
      continue;
    for (const at::Tensor& p : claim->parameters_) p.mutable_grad().reset();
  }
}

}  // namespace torchrig::detail
