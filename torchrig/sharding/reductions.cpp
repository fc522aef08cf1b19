#include "torchrig/sharding/reductions.h"

#include <ATen/ATen.h>

#include "torchrig/comm/collectives.h"
#include "torchrig/core/warnings.h"
#include "torchrig/sharding/common_memory.h"

namespace torchrig::detail {
namespace {

constexpr const char* kTermsCall = "the gradients of a fully sharded model";

void add_to_share(const GradientShare::Target& target, int64_t place, const at::Tensor& mean) {
  const at::Tensor part = target.values.narrow(0, place, mean.numel());
  target.is_first ? part.copy_(mean) : part.add_(mean);
}

// Only the weights that are being trained get room. A sum in 16 bits would be rounded once a rank.
const std::vector<at::Tensor>& make_common_gradients(ShardedModel& model) {
  Team& team = model.holders->team();
  std::string own;
  for (const ShardedWeight& weight : model.weights) {
    const bool is_trained = std::ranges::any_of(weight.handles, &at::Tensor::requires_grad);
    own += is_trained && weight.blank.element_size() >= 4 ? '1' : '0';
  }
  const std::string chosen = team.gather_text(kTermsCall, own)[0];
  std::vector<at::Tensor> like(chosen.size());
  for (size_t i = 0; i < like.size(); ++i) {
    if (chosen[i] == '1') like[i] = model.weights[i].blank;
  }
  CommonMemory memory = make_common_memory(team, like, at::kCPU);
  if (!memory.problem.empty() && team.rank() == 0)
    warn_once("The gradients do not fit into shared memory, so they are sent, which is slower. " +
              memory.problem);
  auto& wholes = model.common_gradients.emplace(std::move(memory.tensors));
  wholes.resize(like.size());
  for (size_t i = 0; i < wholes.size(); ++i) {
    if (!wholes[i].defined()) continue;
    const Range range = model.holders->own_range(wholes[i].numel());
    model.weights[i].gradient.place_at(wholes[i].slice(0, range.begin, range.end).variable_data());
  }
  return wholes;
}

// Each rank adds its terms straight to the shares, first to its own, and then to those of the next
// ranks in rotation. So no two write to one share at a time, and the order of a sum is fixed.
void add_in_rotation(ShardedModel& model, const std::vector<size_t>& indices,
                     const std::vector<at::Tensor>& common) {
  Team& team = model.holders->team();
  const double factor = 1.0 / team.size();
  std::vector<at::Tensor> terms;
  for (const size_t index : indices) {
    GradientShare& gradient = model.weights[index].gradient;
    const Range own = model.holders->own_range(terms.emplace_back(gradient.release_term()).numel());
    const at::Tensor part = terms.back().slice(0, own.begin, own.end);
    GradientShare::Target target = gradient.target();
    target.is_first ? at::mul_out(target.values, part, at::scalar_tensor(factor, part.options()))
                    : target.values.add_(part, factor);
  }
  team.run(Call(kTermsCall, terms), at::kCPU, false, [&](Transport& transport, Waiter& waiter) {
    for (int shift = 1; shift < team.size(); ++shift) {
      transport.agree(waiter);
      for (size_t i = 0; i < terms.size(); ++i) {
        const Range range =
            shard_of(terms[i].numel(), (team.rank() + shift) % team.size(), team.size());
        common[indices[i]]
            .slice(0, range.begin, range.end)
            .add_(terms[i].slice(0, range.begin, range.end), factor);
      }
    }
    transport.agree(waiter);
  });
}

CommStream::Number scatter_terms(ShardedModel& model, const std::vector<size_t>& indices,
                                 CommStream* comm_stream) {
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
  const CommStream::Body body = [=](Transport& transport, Waiter& waiter) {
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
  if (comm_stream != nullptr) return comm_stream->start(call, model.device, body);
  team.run(call, model.device, false, body);
  return 0;
}

void average_shares(Team& across, at::TensorList shares, bool compress) {
  if (!compress || shares.empty()) return across.all_reduce(kTermsCall, shares, Reduce::Mean);
  across.run(Call(kTermsCall, shares), shares[0].device(), false,
             [&](Transport& transport, Waiter& waiter) {
               for (const at::Tensor& share : shares) {
                 if (share.numel() > 0)
                   transport.start_sum(share.div_(across.size()), true)(waiter);
               }
             });
}

}  // namespace

CommStream::Number reduce_terms(ShardedModel& model, const std::vector<size_t>& indices,
                                CommStream* comm_stream) {
  if (model.holders->across() != nullptr) model.unaveraged.insert(indices.begin(), indices.end());
  if (!model.is_common || model.holders->team().size() == 1)
    return scatter_terms(model, indices, comm_stream);
  const std::vector<at::Tensor>& common =
      model.common_gradients ? *model.common_gradients : make_common_gradients(model);
  std::vector<size_t> in_common;
  std::vector<size_t> others;
  for (const size_t index : indices)
    (common[index].defined() ? in_common : others).push_back(index);
  if (!in_common.empty()) add_in_rotation(model, in_common, common);
  return others.empty() ? 0 : scatter_terms(model, others, comm_stream);
}

// What was averaged before is equal in all teams, so it is its own mean.
void average_over_teams(ShardedModel& model) {
  Team* across = model.holders->across();
  if (across == nullptr) return;
  const at::Tensor flags = at::zeros({std::ssize(model.weights)}, at::kLong);
  const std::span in_any_team(flags.data_ptr<int64_t>(), model.weights.size());
  for (const size_t index : std::exchange(model.unaveraged, {}))
    in_any_team[index] = model.weights[index].gradient.values().defined() ? 1 : 0;
  across->all_reduce(kTermsCall, flags, Reduce::Max, true);
  std::vector<at::Tensor> shares;
  for (size_t index = 0; index < in_any_team.size(); ++index) {
    if (in_any_team[index] == 0) continue;
    const GradientShare::Target target = model.weights[index].gradient.target();
    shares.push_back(target.is_first ? target.values.zero_() : target.values);
  }
  if (shares.empty()) return;
  average_shares(*across, shares, model.options.compress_gradients);
  broadcast_tensors(*across, "the broadcast of buffers", model.broadcast_buffers, 0);
}

}  // namespace torchrig::detail
