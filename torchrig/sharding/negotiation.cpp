#include "torchrig/sharding/negotiation.h"

#include <set>

#include <ATen/ATen.h>

#include "torchrig/core/text.h"
#include "torchrig/io/json.h"

namespace torchrig::detail {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(GatherBucketId, model, block, form)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(WeightId, model, index)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TransferRequest, phase, is_done, fetch, reduce, subject)

namespace {

constexpr const char* kNegotiationCall = "a call of a fully sharded model";

const char* describe_phase(Phase phase) {
  constexpr std::array kNames{"runs it with gradients", "evaluates it", "is in its backward pass",
                              "steps or clips it", "has ended an evaluation loop"};
  return kNames.at(static_cast<size_t>(phase));
}

bool can_serve(Phase idle, Phase other) {
  return idle == Phase::kIdle && (other == Phase::kForward || other == Phase::kEvaluation);
}

template <typename Id>
void add_new(const std::vector<Id>& ids, std::vector<Id>& all) {
  std::set<Id> seen(all.begin(), all.end());
  std::ranges::copy_if(ids, std::back_inserter(all),
                       [&](const Id& id) { return seen.insert(id).second; });
}

}  // namespace

Negotiation::Negotiation(Team& team) : team_(team) {
  if (team.size() == 1) return;
  team.run(Call("fully_shard"), at::kCPU, true, [&](Transport& cpu, Waiter& waiter) {
    channel_ = cpu.open_channel(waiter);
    cpu.agree(waiter);
  });
}

bool Negotiation::all_have(const std::string& text) {
  const auto hash = static_cast<int64_t>(std::hash<std::string>()(text) >> 1U);
  // A message that is given up on must not outlive its memory, so these own theirs.
  const at::Tensor hashes = at::empty({team_.size()}, at::kLong);
  team_.run(Call(kNegotiationCall), at::kCPU, false, [&](Transport& cpu, Waiter& waiter) {
    (channel_ ? *channel_ : cpu).all_gather(at::tensor(hash), hashes, waiter);
  });
  return std::ranges::count(std::span(hashes.const_data_ptr<int64_t>(), team_.size()), hash) ==
         team_.size();
}

TransferRequest Negotiation::run(const TransferRequest& own) {
  if (team_.size() == 1) return own;
  const std::string text = Json(own).dump();
  if (all_have(text)) return own;
  const std::vector<std::string> texts = team_.gather_text(kNegotiationCall, text);
  TransferRequest all{Phase::kIdle, true};
  int first = -1;
  for (int rank = 0; rank < team_.size(); ++rank) {
    TransferRequest request{Phase::kIdle};
    Json::parse(texts[rank]).get_to(request);
    if (first < 0 || can_serve(all.phase, request.phase)) {
      first = rank;
      all.phase = request.phase;
    } else if (request.phase != all.phase && !can_serve(request.phase, all.phase)) {
      fail("The ranks are at different points with a fully sharded model: rank ",
           team_.world_ranks()[first], ' ', describe_phase(all.phase), ", but rank ",
           team_.world_ranks()[rank], ' ', describe_phase(request.phase), ". ", kFullyShardedCure);
    }
    if (request.subject != all.subject && rank > 0) {
      fail("Rank ", team_.world_ranks()[0], " and rank ", team_.world_ranks()[rank],
           " are in different calls of a fully sharded model's optimizers. ", kFullyShardedCure);
    }
    all.subject = request.subject;
    all.is_done = all.is_done && request.is_done;
    add_new(request.fetch, all.fetch);
    add_new(request.reduce, all.reduce);
  }
  return all;
}

}  // namespace torchrig::detail
