#include "torchrig/parallel/zero_reducer.h"

#include <ATen/ATen.h>

#include "torchrig/core/gradients.h"
#include "torchrig/core/text.h"
#include "torchrig/parallel/replica.h"

namespace torchrig::detail {
namespace {

constexpr const char* kShardedCall = "the sharded optimizer step";
// Ranks in different stages are in different calls.
constexpr int kGathers = 1;
constexpr int kReduces = 2;

}  // namespace

void ZeroReducer::claim(std::vector<at::Tensor> parameters) {
  require_whole(parameters);
  for (const at::Tensor& parameter : parameters) {
    require_not_rank_local(parameter, "a sharded optimizer");
    if (!stepper_.can_shard(parameter) || parameter.device() != parameters[0].device()) {
      fail(
          "A sharded optimizer needs real, densely stored parameters on one device, but has one "
          "of ",
          parameter.toString(), parameter.sizes(), ". Give that one to an unsharded optimizer.");
    }
  }
  back_to_terms();
  const at::NoGradGuard no_grad;
  std::unordered_map<const void*, at::Tensor> layouts;
  for (const at::Tensor& parameter : parameters) {
    layouts[parameter.unsafeGetTensorImpl()] =
        at::empty_strided(parameter.sizes(), parameter.strides(), at::kMeta);
    // Shards are cut in memory order, so a new layout gives each rank other elements.
    const at::Tensor& old = layouts_[parameter.unsafeGetTensorImpl()];
    if (!old.defined() || old.sizes() != parameter.sizes() || same_dense_layout(old, parameter))
      continue;
    stepper_.change_state(parameter, [&](const at::Tensor& kept) {
      const at::Tensor whole = gather_into(
          at::empty_strided(old.sizes(), old.strides(), parameter.options().dtype(kept.dtype())),
          kept);
      return kept_state(at::empty_like(parameter, kept.scalar_type()).copy_(whole));
    });
  }
  layouts_ = std::move(layouts);
  claim_ = std::make_unique<Claim>(*team_, parameters);
  parameters_ = std::move(parameters);
}

void ZeroReducer::before_clearing() {
  Reducer::before_clearing();
  forget_reduction();
}

void ZeroReducer::forget_reduction() {
  reduced_.clear();
  factor_.reset();
}

void ZeroReducer::note_reduced(bool stepped) {
  has_stepped_ = stepped;
  reduced_.clear();
  const auto self = shared_from_this();
  for (const at::Tensor& parameter : parameters_) {
    const at::Tensor& gradient = parameter.grad();
    reduced_.push_back({TensorIdentity(gradient), gradient.defined() ? gradient._version() : 0});
    // Anew each time, since a program's first register_hook() removes all others.
    before_gradient(parameter, self, [this] { back_to_terms(); });
  }
}

bool ZeroReducer::are_still_reduced() {
  bool all = !reduced_.empty();
  for (size_t i = 0; i < reduced_.size(); ++i) {
    const at::Tensor& gradient = parameters_[i].grad();
    const bool was_written = gradient.defined() && reduced_[i].gradient.is(gradient) &&
                             gradient._version() != reduced_[i].version;
    // What is written between two steps without a backward pass is a term that was made by hand.
    if (has_stepped_ && was_written) reduced_[i].gradient = TensorIdentity();
    if (factor_.defined() && was_written) {
      fail(
          "A gradient was written to after clip_grad_norm(), but a sharded optimizer clips only as "
          "it steps. Write before clipping, or call zero_grad() on the wrapper first.");
    }
    all = all && reduced_[i].gradient.is(gradient);
  }
  return all;
}

void ZeroReducer::back_to_terms() {
  const std::scoped_lock lock(hook_mutex_);
  if (reduced_.empty()) return;
  const NoInterception hidden;
  const at::NoGradGuard no_grad;
  for (const size_t i : active_) {
    const at::Tensor& gradient = parameters_[i].grad();
    if (!gradient.defined() || !reduced_[i].gradient.is(gradient)) continue;
    const Range own = kept_range(gradient.numel());
    scale_gradients(own_view(gradient).mul_(team_->size()), factor_);
    flat_view(gradient).slice(0, 0, own.begin).zero_();
    flat_view(gradient).slice(0, own.end).zero_();
  }
  forget_reduction();
}

// Backward may have reached the parameters on some ranks only, so the ranks decide together.
bool ZeroReducer::needs_reduction() {
  std::vector<int64_t> flags;
  flags.reserve(parameters_.size() + 1);
  for (const at::Tensor& parameter : parameters_)
    flags.push_back(parameter.grad().defined() ? 1 : 0);
  flags.push_back(are_still_reduced() ? 0 : 1);
  team_->all_reduce(kShardedCall, at::from_blob(flags.data(), {std::ssize(flags)}, at::kLong),
                    Reduce::Max);
  if (flags.back() == 0) return false;
  back_to_terms();
  active_.clear();
  for (size_t i = 0; i < parameters_.size(); ++i) {
    if (flags[i] == 0) continue;
    at::Tensor& gradient = parameters_[i].mutable_grad();
    if (gradient.defined() && gradient.is_sparse()) gradient = gradient.to_dense();
    gradient = writable_gradient(parameters_[i]);
    active_.push_back(i);
  }
  return true;
}

std::vector<at::Tensor> ZeroReducer::active_gradients() const {
  std::vector<at::Tensor> gradients;
  gradients.reserve(active_.size());
  for (const size_t i : active_) gradients.push_back(parameters_[i].grad());
  return gradients;
}

Reduction ZeroReducer::reduction() const {
  return {Reduce::Mean, std::ranges::any_of(replicas_on(*team_), [&](const auto& replica) {
            return replica->options().compress_gradients && replica->has_any(parameters_);
          })};
}

at::Tensor ZeroReducer::own_view(const at::Tensor& dense) const {
  const Range own = kept_range(dense.numel());
  return flat_view(dense).slice(0, own.begin, own.end);
}

void ZeroReducer::run(int stage, at::TensorList tensors,
                      const std::function<void(Transport&, Waiter&)>& body) const {
  if (!tensors.empty())
    team_->run(Call(kShardedCall, tensors, stage), tensors[0].device(), false, body);
}

Reducer::Gradients ZeroReducer::gradients(bool with_norms) {
  const bool reduces = needs_reduction();
  const std::vector<at::Tensor> whole = active_gradients();
  Gradients result;
  if (reduces) {
    std::vector<std::optional<SquareSum>> sums(whole.size());
    const ChunkVisitor add_up = [&](const std::vector<Chunk>& chunks) {
      for (const auto& [index, range] : chunks) {
        if (!SquareSum::supports(whole[index])) continue;
        auto& sum = sums[index];
        if (!sum) sum.emplace(whole[index], 1);
        sum->add(whole[index], range);
      }
    };
    const bool takes_norms = with_norms && team_->job().has_fast_kernels();
    run(kReduces, whole, [&](Transport& transport, Waiter& waiter) {
      transport.reduce_scatter(whole, reduction(), takes_norms ? add_up : ChunkVisitor(), waiter);
    });
    for (const auto& sum : sums) result.norms.push_back(sum ? sum->norm() : at::Tensor());
  }
  for (const at::Tensor& gradient : whole) result.tensors.push_back(own_view(gradient));
  scale_gradients(result.tensors, std::exchange(factor_, {}));
  note_reduced(false);
  return result;
}

at::Tensor ZeroReducer::whole_norm(const at::Tensor& own, double norm_type) {
  const at::Tensor all = team_->all_gather("clip_grad_norm", own.to(at::kDouble));
  return at::linalg_vector_norm(all, norm_type)
      .to(active_.empty() ? at::kFloat : parameters_[active_[0]].scalar_type());
}

void ZeroReducer::scale(const Gradients& gradients, const at::Tensor& factor) {
  // A NaN that waited would also spoil the zeros of a later zero_grad().
  if (factor.defined() && factor.is_cpu() && std::isfinite(factor.item<double>())) {
    factor_ = factor;
  } else {
    scale_gradients(gradients.tensors, factor);
  }
}

void ZeroReducer::step() {
  const bool reduces = needs_reduction();
  const std::vector<at::Tensor> gradients = active_gradients();
  std::vector<at::Tensor> values;
  std::vector<Stepper::Shard> shards;
  for (const size_t i : active_) {
    values.push_back(parameters_[i]);
    shards.push_back({i, own_view(parameters_[i]), own_view(parameters_[i].grad())});
    parameters_[i].unsafeGetTensorImpl()->bump_version();
  }
  const at::Tensor factor = std::exchange(factor_, {});
  stepper_.step_shards(shards, [&](const ChunkVisitor& step_chunks) {
    const ChunkVisitor scale_and_step = [&](std::vector<Chunk> chunks) {
      for (auto& [index, range] : chunks) {
        const int64_t start = kept_range(values[index].numel()).begin;
        range = {range.begin - start, range.end - start};
        if (factor.defined()) shards[index].gradient.slice(0, range.begin, range.end).mul_(factor);
      }
      step_chunks(chunks);
    };
    run(kGathers + (reduces ? kReduces : 0), values, [&](Transport& transport, Waiter& waiter) {
      if (reduces) {
        transport.reduce_scatter_then_gather(gradients, reduction(), scale_and_step, values,
                                             waiter);
      } else {
        transport.all_gather_shards(values, scale_and_step, waiter);
      }
    });
  });
  note_reduced(true);
}

at::Tensor ZeroReducer::kept_state(const at::Tensor& whole) const {
  return own_view(whole).clone();
}

at::Tensor ZeroReducer::gather_into(const at::Tensor& whole, const at::Tensor& kept) const {
  own_view(whole).copy_(kept);
  run(kGathers, whole, [&](Transport& transport, Waiter& waiter) {
    transport.all_gather_shards(whole, {}, waiter);
  });
  return whole;
}

at::Tensor ZeroReducer::whole_state(const at::Tensor& parameter, const at::Tensor& kept) const {
  return gather_into(at::empty_like(parameter, kept.scalar_type()).detach(), kept);
}

}  // namespace torchrig::detail
