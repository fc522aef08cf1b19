#include "torchrig/optim/sharded_step.h"

#include <ATen/ATen.h>

#include "torchrig/core/tensors.h"
#include "torchrig/core/text.h"
#include "torchrig/distributed/replica.h"
#include "torchrig/optim/clipping.h"

namespace torchrig::detail {
namespace {

constexpr const char* kShardedCall = "the sharded optimizer step";

std::vector<at::Tensor> gradients_of(at::TensorList parameters) {
  std::vector<at::Tensor> gradients;
  for (const at::Tensor& parameter : parameters) gradients.push_back(parameter.grad());
  return gradients;
}

}  // namespace

void ShardedStep::claim() {
  release();
  std::optional<at::Device> device;
  for (const auto& group : optimizer_.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      if (!FusedStep::supports(parameter) ||
          parameter.device() != device.value_or(parameter.device())) {
        fail(
            "A sharded optimizer needs real, densely stored parameters on one device, but has one "
            "of ",
            parameter.toString(), parameter.sizes(), ". Give that one to an unsharded optimizer.");
      }
      device = parameter.device();
      ++job_->sharded[claimed_.emplace_back(parameter.unsafeGetTensorImpl())];
    }
  }
}

void ShardedStep::release() {
  for (const void* parameter : std::exchange(claimed_, {})) {
    if (--job_->sharded[parameter] == 0) job_->sharded.erase(parameter);
  }
}

void ShardedStep::find_active() {
  std::vector<int64_t> used;
  for (const auto& group : optimizer_.param_groups()) {
    for (const at::Tensor& parameter : group.params())
      used.push_back(parameter.grad().defined() ? 1 : 0);
  }
  job_->all_reduce(kShardedCall, at::from_blob(used.data(), {std::ssize(used)}, at::kLong),
                   Reduce::Max);
  parameters_.clear();
  groups_.clear();
  auto flag = used.begin();
  for (size_t g = 0; g < optimizer_.param_groups().size(); ++g) {
    for (const at::Tensor& parameter : optimizer_.param_groups()[g].params()) {
      if (*flag++ == 0) continue;
      at::Tensor& gradient = parameter.mutable_grad();
      if (gradient.defined() && gradient.is_sparse()) gradient = gradient.to_dense();
      gradient = writable_gradient(parameter);
      parameters_.push_back(parameter);
      groups_.push_back(g);
    }
  }
}

void ShardedStep::exchange(at::TensorList reduced, at::TensorList gathered,
                           const Transport::ShareVisitor& visit) const {
  const at::TensorList shapes = reduced.empty() ? gathered : reduced;
  if (shapes.empty()) return;
  const bool compress = std::ranges::any_of(job_->live_replicas(), [&](const auto& replica) {
    return replica->options().compress_gradients && replica->reduces_any(parameters_);
  });
  job_->run(Call(kShardedCall, shapes, (reduced.empty() ? 0 : 2) + (gathered.empty() ? 0 : 1)),
            shapes[0].device(), false, [&](Transport& transport, Waiter& waiter) {
              transport.exchange_shares(reduced, gathered, compress, visit, waiter);
            });
}

at::Tensor ShardedStep::own_view(const at::Tensor& dense) const {
  const Share own = Share::of(dense.numel(), job_->rank(), job_->size());
  return flat_view(dense).slice(0, own.begin, own.end);
}

std::vector<at::Tensor> ShardedStep::own_gradients() {
  if (!reduced_) {
    find_active();
    exchange(gradients_of(parameters_), {}, {});
    reduced_ = true;
  }
  std::vector<at::Tensor> shares;
  shares.reserve(parameters_.size());
  for (const at::Tensor& parameter : parameters_) shares.push_back(own_view(parameter.grad()));
  scale_gradients(shares, std::exchange(clip_factor_, {}));
  return shares;
}

std::vector<at::Tensor> ShardedStep::reduce_taking_norms() {
  find_active();
  const std::vector<at::Tensor> gradients = gradients_of(parameters_);
  std::vector<std::optional<SquareSum>> sums(gradients.size());
  exchange(gradients, {}, [&](const std::vector<std::pair<size_t, Share>>& ranges) {
    for (const auto& [index, range] : ranges) {
      if (!SquareSum::supports(gradients[index])) continue;
      auto& sum = sums[index];
      if (!sum) sum.emplace(gradients[index], 1);
      sum->add(gradients[index], range);
    }
  });
  reduced_ = true;
  std::vector<at::Tensor> norms;
  norms.reserve(sums.size());
  for (const auto& sum : sums) norms.push_back(sum ? sum->norm() : at::Tensor());
  return norms;
}

at::Tensor ShardedStep::clip_by_norm(double max_norm, double norm_type) {
  std::vector<at::Tensor> norms;
  if (!reduced_ && norm_type == 2 && job_->has_fast_kernels()) norms = reduce_taking_norms();
  const auto known = [&](size_t i) { return norms.empty() ? at::Tensor() : norms[i]; };
  Clipping clipping = find_clipping(own_gradients(), max_norm, norm_type, known, job_.get());
  clip_factor_ = std::move(clipping.factor);
  return clipping.norm;
}

void ShardedStep::step() {
  if (!reduced_) find_active();
  std::vector<StepItem> items;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    items.push_back({.values = own_view(parameters_[i]),
                     .gradient = own_view(parameters_[i].grad()),
                     .group = groups_[i]});
    kernel_.advance(parameters_[i], items.back());
    parameters_[i].unsafeGetTensorImpl()->bump_version();
  }
  const at::Tensor factor = std::exchange(clip_factor_, {});
  const auto step_pieces = [&](const std::vector<std::pair<size_t, Share>>& ranges) {
    std::vector<StepItem> pieces;
    for (const auto& [index, range] : ranges) {
      StepItem& piece = pieces.emplace_back(items[index]);
      if (range.size() == piece.values.numel()) continue;
      const int64_t offset =
          range.begin - Share::of(parameters_[index].numel(), job_->rank(), job_->size()).begin;
      for (at::Tensor* tensor :
           {&piece.values, &piece.gradient, piece.state.data(), &piece.state[1], &piece.state[2]}) {
        if (tensor->defined()) *tensor = tensor->narrow(0, offset, range.size());
      }
    }
    for (const StepItem& piece : pieces) scale_gradients(piece.gradient, factor);
    kernel_.apply(pieces);
  };
  exchange(std::exchange(reduced_, false) ? std::vector<at::Tensor>() : gradients_of(parameters_),
           parameters_, step_pieces);
}

at::Tensor ShardedStep::share(const at::Tensor& whole) const {
  return own_view(whole).clone();
}

at::Tensor ShardedStep::whole(const at::Tensor& parameter, const at::Tensor& share) const {
  at::Tensor result = at::empty_like(parameter).detach();
  own_view(result).copy_(share);
  exchange({}, result, {});
  return result;
}

}  // namespace torchrig::detail
