#include "torchrig/optim/optimizer.h"

#include <unordered_set>

#include "torchrig/core/tensors.h"
#include "torchrig/distributed/replica.h"
#include "torchrig/module/overlap.h"
#include "torchrig/optim/clipping.h"
#include "torchrig/optim/loss_scaler.h"
#include "torchrig/optim/optimizer_state.h"
#include "torchrig/optim/sharded_step.h"

namespace torchrig {

struct Optimizer::State {
  torch::optim::Optimizer& wrapped;
  Precision precision;
  std::unique_ptr<detail::FusedStep> fused = nullptr;
  std::unique_ptr<detail::ShardedStep> sharded = nullptr;
  std::shared_ptr<detail::LossScaler> scaler = nullptr;

  // The parameters as last seen, and those that share the memory of an earlier one.
  std::vector<std::pair<const void*, detail::Address>> known = {};
  std::vector<std::pair<at::Tensor, at::Tensor>> aliases = {};

  bool unscaled = false;
  bool overflowed = false;
  bool skipped = false;

  template <typename Visit>
  void for_each_parameter(const Visit& visit) const {
    for (const auto& group : wrapped.param_groups()) {
      for (const at::Tensor& parameter : group.params()) visit(parameter);
    }
  }

  // Groups may be changed through the wrapped optimizer, and ties made or moved, at any time.
  void refresh() {
    const auto identities = [&] {
      decltype(known) list;
      for_each_parameter([&](const at::Tensor& p) {
        list.emplace_back(p.unsafeGetTensorImpl(), detail::address_of(p));
      });
      return list;
    };
    if (identities() == known) return;
    std::unordered_set<const void*> seen;
    std::vector<at::Tensor> all;
    for (auto& group : wrapped.param_groups()) {
      std::erase_if(group.params(), [&](const at::Tensor& p) {
        return !seen.insert(p.unsafeGetTensorImpl()).second;
      });
      all.insert(all.end(), group.params().begin(), group.params().end());
    }
    const std::vector<size_t> first = detail::first_of_same(all);
    aliases.clear();
    for (size_t i = 0; i < all.size(); ++i) {
      if (first[i] != i) aliases.emplace_back(all[i], all[first[i]]);
    }
    if (sharded) sharded->claim();
    known = identities();
  }

  // Tensors that share memory are one parameter, whose gradient is the sum of theirs.
  void merge_aliases() {
    refresh();
    for (const auto& [alias, owner] : aliases) {
      const at::Tensor gradient = std::exchange(alias.mutable_grad(), {});
      if (gradient.defined()) detail::add_gradient(owner, gradient);
    }
  }

  std::vector<at::Tensor> gradients() {
    merge_aliases();
    if (sharded) return sharded->own_gradients();
    std::vector<at::Tensor> list;
    for_each_parameter([&](const at::Tensor& p) {
      if (p.grad().defined()) list.push_back(p.grad());
    });
    // Autograd can give two parameters one gradient, which must not be scaled twice.
    for (const auto& set : detail::overlap_sets(list)) {
      for (size_t i = 1; i < set.size(); ++i)
        detail::replace_data(list[set[i]], list[set[i]].clone());
    }
    return list;
  }

  // The job whose ranks all step these parameters, if there is one.
  std::shared_ptr<detail::Job> stepping_job() const {
    auto job = detail::Job::if_distributed();
    if (!job || sharded) return job;
    // During join() a finished rank may not step; the mean gradients then decide for all.
    if (job->joining) return nullptr;
    for (const auto& weak : job->replicas) {
      const auto replica = weak.lock();
      bool shared = false;
      for_each_parameter(
          [&](const at::Tensor& p) { shared = shared || (replica && replica->reduces(p)); });
      if (shared) return job;
    }
    return nullptr;
  }

  void unscale() {
    if (!scaler || unscaled) return;
    const at::NoGradGuard no_grad;
    const std::vector<at::Tensor> list = gradients();
    overflowed = !list.empty() && detail::unscale_and_check(list, scaler->scale_of_gradients());
    unscaled = true;
    if (const auto job = stepping_job()) {
      const at::Tensor anywhere = at::tensor(int64_t{overflowed ? 1 : 0});
      job->all_reduce("the overflow check", anywhere, Reduce::Max);
      overflowed = anywhere.item<int64_t>() != 0;
    }
  }

  void forget_gradients() {
    unscaled = false;
    if (sharded) sharded->forget();
  }

  void apply_fused() const {
    std::vector<detail::StepItem> items;
    bool has_rest = false;
    for (size_t g = 0; g < wrapped.param_groups().size(); ++g) {
      for (const at::Tensor& p : wrapped.param_groups()[g].params()) {
        if (!p.grad().defined()) continue;
        if (p.grad().is_sparse() || !fused->supports(p)) {
          has_rest = true;
          continue;
        }
        fused->advance(p, items.emplace_back(detail::StepItem{
                              .values = p, .gradient = detail::dense_gradient(p), .group = g}));
      }
    }
    if (has_rest) {
      // The stock step sees only the gradients that the fused one cannot take.
      std::vector<at::Tensor> hidden;
      hidden.reserve(items.size());
      for (const auto& item : items)
        hidden.push_back(std::exchange(item.values.mutable_grad(), {}));
      const detail::AtExit restore([&] {
        for (size_t i = 0; i < items.size(); ++i) items[i].values.mutable_grad() = hidden[i];
      });
      detail::complete_adagrad_state(wrapped);
      wrapped.step();
    }
    fused->apply(items);
    // The fused kernels leave versions alone, which would hide a backward pass through old weights.
    for (const auto& item : items) item.values.unsafeGetTensorImpl()->bump_version();
  }

  void apply() {
    const at::NoGradGuard no_grad;
    const Autocast exact(Precision::Float32);
    merge_aliases();
    if (sharded) {
      sharded->step();
    } else if (fused) {
      apply_fused();
    } else {
      detail::complete_adagrad_state(wrapped);
      wrapped.step();
    }
  }

  at::Tensor evaluate_until_finite(const Closure& closure) {
    while (true) {
      forget_gradients();
      at::Tensor loss = closure();
      merge_aliases();
      unscale();
      if (!scaler || !overflowed) return loss;
      if (scaler->scale() <= 1 || !scaler->back_off()) {
        detail::fail(
            "The closure's gradients are not finite even without a loss scale. The model has "
            "diverged, or needs more range than float16: try Precision::BFloat16.");
      }
    }
  }
};

Optimizer::Optimizer(torch::optim::Optimizer& optimizer, const OptimizerOptions& options)
    : state_(std::make_unique<State>(State{optimizer, options.precision})) {
  State& s = *state_;
  if (options.fused) s.fused = detail::FusedStep::for_optimizer(optimizer);
  if (options.sharded && !s.fused) {
    detail::fail(
        "OptimizerOptions::sharded needs a fused step, which SGD, Adam, AdamW and Adagrad have.");
  }
  s.refresh();
  if (auto job = options.sharded ? detail::Job::for_call("A sharded optimizer") : nullptr) {
    const c10::IValue whole = state_dict();
    s.sharded = std::make_unique<detail::ShardedStep>(std::move(job), optimizer, *s.fused);
    s.sharded->claim();
    load_state_dict(whole);
  }
  if (options.share_scale_with != nullptr) {
    s.precision = options.share_scale_with->state_->precision;
    s.scaler = options.share_scale_with->state_->scaler;
  } else if (options.precision == Precision::Float16) {
    s.scaler = std::make_shared<detail::LossScaler>(options.loss_scale);
  }
  if (s.scaler) s.scaler->add_user();
}

Optimizer::~Optimizer() {
  if (state_->scaler) state_->scaler->remove_user(this);
}

Autocast Optimizer::autocast() const {
  return Autocast(state_->precision);
}

at::Tensor Optimizer::scale_loss(const at::Tensor& loss) {
  State& s = *state_;
  if (s.unscaled || (s.sharded && s.sharded->is_reduced())) {
    detail::fail(
        "These gradients were already unscaled or clipped, so no more can be added. Clip after "
        "the last backward(), or call zero_grad() on the wrapper first.");
  }
  if (!s.scaler) return loss;
  return loss.to(at::promote_types(loss.scalar_type(), at::kFloat)) *
         s.scaler->scale_for_loss(this);
}

void Optimizer::unscale() {
  state_->unscale();
}

at::Tensor Optimizer::clip_grad_norm(double max_norm, double norm_type) {
  unscale();
  const at::NoGradGuard no_grad;
  return detail::clip_by_norm(state_->gradients(), max_norm, norm_type,
                              state_->sharded ? &state_->sharded->job() : nullptr);
}

void Optimizer::clip_grad_value(double max_value) {
  unscale();
  const at::NoGradGuard no_grad;
  detail::clip_by_value(state_->gradients(), max_value);
}

void Optimizer::step() {
  State& s = *state_;
  s.unscale();
  s.skipped = s.scaler && s.overflowed;
  if (!s.skipped) s.apply();
  if (s.scaler) s.scaler->record_step(this, s.skipped);
  s.forget_gradients();
}

at::Tensor Optimizer::step(const Closure& closure) {
  State& s = *state_;
  if (!closure) {
    step();
    return {};
  }
  if (detail::is_first_order(s.wrapped)) {
    const at::AutoGradMode with_grad(true);
    at::Tensor loss = closure();
    step();
    return loss;
  }
  s.refresh();
  detail::complete_adagrad_state(s.wrapped);
  at::Tensor loss = s.wrapped.step([&] { return s.evaluate_until_finite(closure); });
  s.skipped = false;
  if (s.scaler) s.scaler->record_step(this, false);
  s.forget_gradients();
  return loss;
}

void Optimizer::zero_grad(bool set_to_none) {
  state_->forget_gradients();
  // Unlike the stock method, this also takes gradients that are views.
  state_->for_each_parameter([&](const at::Tensor& parameter) {
    at::Tensor& gradient = parameter.mutable_grad();
    if (gradient.defined()) gradient = set_to_none ? at::Tensor() : gradient.detach().zero_();
  });
}

bool Optimizer::step_was_skipped() const {
  return state_->skipped;
}

double Optimizer::loss_scale() const {
  return state_->scaler ? state_->scaler->scale() : 1;
}

void Optimizer::add_param_group(const torch::optim::OptimizerParamGroup& group) {
  state_->wrapped.add_param_group(group);
  state_->refresh();
}

std::vector<torch::optim::OptimizerParamGroup>& Optimizer::param_groups() const {
  return state_->wrapped.param_groups();
}

c10::IValue Optimizer::state_dict() const {
  State& s = *state_;
  const at::NoGradGuard no_grad;
  s.refresh();
  const detail::Dict dict =
      detail::export_optimizer(s.wrapped, [&](const at::Tensor& p, const at::Tensor& state) {
        if (state.is_sparse()) return state.to_dense();
        return s.sharded ? s.sharded->whole(p, state) : state;
      });
  if (s.scaler) dict.insert("loss_scaler", s.scaler->state());
  return dict;
}

void Optimizer::load_state_dict(const c10::IValue& state) {
  State& s = *state_;
  s.refresh();
  detail::import_optimizer(s.wrapped, state,
                           [&](const at::Tensor& /*parameter*/, const at::Tensor& whole) {
                             return s.sharded ? s.sharded->share(whole) : whole;
                           });
  if (const auto saved = detail::lookup(state, "loss_scaler"); s.scaler && !saved.isNone())
    s.scaler->load(saved);
  s.forget_gradients();
}

torch::optim::Optimizer& Optimizer::operator*() const {
  return state_->wrapped;
}

std::ostream& operator<<(std::ostream& out, const Optimizer& optimizer) {
  const Optimizer::State& s = *optimizer.state_;
  constexpr std::array kPrecisions{"fp32", "bf16", "fp16"};
  out << detail::describe_optimizer(s.wrapped) << "\n  "
      << kPrecisions[static_cast<size_t>(s.precision)];
  if (s.scaler) out << ", loss scale " << s.scaler->scale();
  return out << (s.fused ? ", fused" : "") << (s.sharded ? ", sharded" : "");
}

}  // namespace torchrig
