#include "torchrig/sharding/reductions.h"

#include <ATen/ATen.h>

#include "torchrig/comm/collectives.h"

namespace torchrig::detail {
namespace {

constexpr const char* kTermsCall = "the gradients of a fully sharded model";

void add_to_share(const GradientShare::Target& target, int64_t place, const at::Tensor& mean) {
  const at::Tensor part = target.values.narrow(0, place, mean.numel());
  target.is_first ? part.copy_(mean) : part.add_(mean);
}

// What was there before this pass is equal in all teams, so it is its own mean.
void average_over_teams(ShardedModel& model, Team& across, const std::set<size_t>& indices) {
  const at::Tensor flags = at::zeros({std::ssize(model.weights)}, at::kLong);
  const std::span in_any_team(flags.data_ptr<int64_t>(), model.weights.size());
  for (const size_t index : indices) in_any_team[index] = 1;
  across.all_reduce(kTermsCall, flags, Reduce::Max, true);
  std::vector<at::Tensor> shares;
  for (size_t index = 0; index < in_any_team.size(); ++index) {
    if (in_any_team[index] == 0) continue;
    const GradientShare::Target target = model.weights[index].gradient.target();
    shares.push_back(target.is_first ? target.values.zero_() : target.values);
  }
  across.all_reduce(kTermsCall, shares, Reduce::Mean);
}

}  // namespace

Lane::Number reduce_terms(ShardedModel& model, const std::vector<size_t>& indices, Lane* lane) {
  std::vector<at::Tensor> terms;
  std::vector<GradientShare::Target> targets;
  std::vector<int64_t> begins;
  for (const size_t index : indices) {
    ShardedWeight& weight = model.weights[index];
    terms.push_back(weight.gradient.release_term());
    targets.push_back(weight.gradient.target());
    begins.push_back(weight.share->begin());
  }
  Team& team = model.holders->team();
  if (team.size() == 1) {
    for (size_t i = 0; i < terms.size(); ++i) add_to_share(targets[i], 0, terms[i]);
    return 0;
  }
  const Reduction how{Reduce::Mean, model.options.compress_gradients};
  const Lane::Body body = [=](Transport& transport, Waiter& waiter) {
    const ChunkVisitor add_up = [&](const std::vector<Chunk>& chunks) {
      for (const auto& [i, range] : chunks) {
        if (range.size() == 0) continue;
        add_to_share(targets[i], range.begin - begins[i],
                     terms[i].narrow(0, range.begin, range.size()));
      }
    };
    transport.reduce_scatter(terms, how, add_up, waiter);
  };
  const Call call(kTermsCall, terms);
  if (lane != nullptr) return lane->start(call, model.device, body);
  team.run(call, model.device, false, body);
  return 0;
}

void end_reductions(ShardedModel& model, const std::set<size_t>& indices) {
  if (Team* across = model.holders->across()) average_over_teams(model, *across, indices);
  broadcast_tensors(*model.holders->all(), "the broadcast of buffers", model.broadcast_buffers, 0);
}

}  // namespace torchrig::detail
