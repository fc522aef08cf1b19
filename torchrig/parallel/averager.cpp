#include "torchrig/parallel/averager.h"

#include "torchrig/comm/collectives.h"
#include "torchrig/core/gradients.h"
#include "torchrig/core/text.h"
#include "torchrig/parallel/mean_graph.h"
#include "torchrig/parallel/registry.h"

namespace torchrig::detail {
namespace {

constexpr const char* kGradientCall = "the gradient reduction";

// Each parameter has these flags, whose sums tell all ranks what any rank has.
enum GradientFlag : uint8_t { kDense, kSparse, kNotInBucket, kWithGraph, kFlagsPerParameter };

float* flags_of(const at::Tensor& flags, size_t parameter) {
  return flags.data_ptr<float>() + (parameter * kFlagsPerParameter);
}

}  // namespace

Averager::Averager(Team& team, int64_t number, std::vector<at::Tensor> parameters,
                   std::vector<bool> expects_sparse, const DdpOptions& options)
    : team_(team),
      number_(number),
      parameters_(std::move(parameters)),
      expects_sparse_(std::move(expects_sparse)),
      options_(options) {
  team_.run(Call("make_ddp"), at::kCPU, false, [&](Transport& cpu, Waiter& waiter) {
    channels_[0] = cpu.open_channel(waiter);
    if (!team_.job().device.is_cpu())
      channels_[1] = team_.transport(team_.job().device).open_channel(waiter);
    cpu.agree(waiter);
  });
}

void Averager::plan() {
  bool changed = takes_part_.empty();
  takes_part_.resize(parameters_.size());
  planned_for_.resize(parameters_.size());
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const at::Tensor& p = parameters_[i];
    const Team* claimant = Claim::team_of(p);
    if (claimant != nullptr && claimant != &team_) {
      fail("This model is wrapped on ", name_ranks(team_.world_ranks()),
           ", but its optimizer is sharded on another communicator, of ",
           name_ranks(claimant->world_ranks()),
           ". Make the optimizer after make_ddp(), or set OptimizerOptions::communicator.");
    }
    const bool takes_part = p.requires_grad() && claimant == nullptr;
    changed = changed || takes_part != takes_part_[i] || !planned_for_[i].type_equal(p.options());
    takes_part_[i] = takes_part;
    planned_for_[i] = p.options();
  }
  if (!changed || !(channels_[0] || channels_[1])) return;
  if (buckets_ && buckets_->has_sent_any()) {
    team_.run(Call(kGradientCall), at::kCPU, false,
              [&](Transport& /*cpu*/, Waiter& waiter) { buckets_->abandon(waiter); });
  }
  std::vector<at::Tensor> members(parameters_.size());
  for (size_t i = 0; i < members.size(); ++i) {
    if (takes_part_[i] && !expects_sparse_[i]) members[i] = parameters_[i];
  }
  // Without a channel of its own, the CPU's buckets are reduced when the pass ends.
  Transport* cpu = channels_[0] ? channels_[0].get() : &team_.transport(at::kCPU);
  buckets_.emplace(std::move(members), std::array{cpu, channels_[1].get()}, team_.size(),
                   options_.bucket_bytes, options_.compress_gradients);
}

void Averager::ready(size_t index) {
  if (buckets_) buckets_->ready(index);
}

at::Tensor Averager::local_flags() const {
  at::Tensor flags = at::zeros({std::ssize(parameters_) * kFlagsPerParameter}, at::kFloat);
  for (size_t i = 0; i < parameters_.size(); ++i) {
    if (!takes_part_[i]) continue;
    float* own = flags_of(flags, i);
    if (!buckets_ || !buckets_->carries_present_gradient(i)) own[kNotInBucket] = 1;
    const at::Tensor& gradient = parameters_[i].grad();
    if (!gradient.defined()) continue;
    own[gradient.layout() == at::kStrided ? kDense : kSparse] = 1;
    if (gradient.requires_grad()) own[kWithGraph] = 1;
  }
  return flags;
}

at::Tensor Averager::norm_of(const at::Tensor& gradient) {
  if (!ReducedNorms::is_possible() || !team_.job().has_fast_kernels() ||
      !team_.transport(at::kCPU).shows_chunks() || !SquareSum::supports(gradient)) {
    return {};
  }
  if (!norms_) norms_.emplace();
  if (at::Tensor norm = norms_->find(gradient); norm.defined()) return norm;
  SquareSum sum(gradient, team_.size());
  sum.add(gradient, {0, gradient.numel()});
  return sum.norm();
}

void Averager::reduce_in_place(at::TensorList gradients) {
  const auto suits = [&](const at::Tensor& gradient) {
    return SquareSum::supports(gradient) && norms_ && norms_->can_remember(gradient);
  };
  if (!norms_ || gradients.empty() || !std::ranges::all_of(gradients, suits)) {
    team_.all_reduce(kGradientCall, gradients, Reduce::Mean);
    return;
  }
  std::vector<SquareSum> sums;
  for (const at::Tensor& gradient : gradients) sums.emplace_back(gradient, team_.size());
  const auto add_up = [&](const std::vector<Chunk>& chunks) {
    for (const auto& [index, range] : chunks) sums[index].add(gradients[index], range);
  };
  // The call is all_reduce()'s, as a rank that has never clipped is in that one.
  team_.run(Call(kGradientCall, gradients, static_cast<int>(Reduce::Mean)), at::kCPU, false,
            [&](Transport& transport, Waiter& waiter) {
              transport.all_reduce_showing(gradients, Reduce::Mean, add_up, waiter);
            });
  for (size_t i = 0; i < sums.size(); ++i) norms_->remember(gradients[i], sums[i].norm());
}

// Returns the mean of the dense gradients, or none for a parameter that has none on any rank.
std::vector<at::Tensor> Averager::reduce_dense(const at::Tensor& flags) {
  std::vector<at::Tensor> means(parameters_.size());
  team_.run(Call(kGradientCall, {}, number_), at::kCPU, false, [&](Transport& cpu, Waiter& waiter) {
    if (buckets_) {
      means = buckets_->finish(flags, waiter);
    } else {
      cpu.all_reduce(flags, Reduce::Max, waiter);
    }
  });
  std::vector<at::Tensor> rest;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const float* any = flags_of(flags, i);
    if (any[kDense] == 0) {
      means[i].reset();
    } else if (any[kNotInBucket] > 0) {
      rest.push_back(means[i] = writable_gradient(parameters_[i]));
    }
  }
  if (norms_) norms_->start_reduction();
  by_device(rest, [&](at::TensorList list) { reduce_in_place(list); });
  return means;
}

at::Tensor Averager::reduce_sparse(const at::Tensor& parameter) {
  const at::Tensor& gradient = parameter.grad();
  const bool has_one = gradient.defined() && gradient.layout() != at::kStrided;
  const at::Tensor own = has_one ? gradient.detach().to_sparse().coalesce() : at::Tensor();
  const at::Tensor nothing = at::empty({0}, parameter.options().layout(at::kStrided));
  // at::cat passes over the one-dimensional empty tensors of ranks that have no gradient.
  const at::Tensor indices =
      at::cat(gather_any(team_, kGradientCall, has_one ? own.indices() : nothing.to(at::kLong)), 1);
  const at::Tensor values =
      at::cat(gather_any(team_, kGradientCall, has_one ? own.values() : nothing));
  const at::Tensor mean =
      at::_sparse_coo_tensor_unsafe(indices, values.div_(team_.size()), parameter.sizes(),
                                    values.options().layout(at::kSparse))
          .coalesce();
  return parameter.layout() == at::kStrided ? mean : mean.to_sparse(parameter.layout());
}

void Averager::average() {
  const at::Tensor flags = local_flags();
  std::vector<at::Tensor> means = reduce_dense(flags);
  std::vector<OwnAndMean> with_graph;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const float* any = flags_of(flags, i);
    if (any[kSparse] > 0) {
      const at::Tensor sparse = reduce_sparse(parameters_[i]);
      means[i] = means[i].defined() ? means[i].add_(sparse) : sparse;
    }
    if (any[kWithGraph] > 0)
      with_graph.push_back({parameters_[i], parameters_[i].grad(), means[i]});
    if (means[i].defined()) parameters_[i].mutable_grad() = std::move(means[i]);
  }
  if (!with_graph.empty()) give_means_a_graph(team_, with_graph);
}

}  // namespace torchrig::detail
