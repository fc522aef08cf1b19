#include "torchrig/optim/optimizer.h"

#include "torchrig/distributed/replica.h"
#include "torchrig/optim/clipping.h"
#include "torchrig/optim/loss_scaler.h"
#include "torchrig/optim/optimizer_state.h"
#include "torchrig/optim/sharded_step.h"
#include "torchrig/optim/stepped_parameters.h"

namespace torchrig {
namespace {

// Null outside join().
detail::Joining* current_join() {
  const auto job = detail::Job::if_distributed();
  return job ? job->joining : nullptr;
}

}  // namespace

struct Optimizer::State {
  torch::optim::Optimizer& wrapped;
  Precision precision;
  detail::SteppedParameters parameters{wrapped};
  std::unique_ptr<detail::FusedStep> fused = nullptr;
  std::unique_ptr<detail::ShardedStep> sharded = nullptr;
  std::shared_ptr<detail::LossScaler> scaler = nullptr;

  // Whether the sharded step has yet to claim the present parameters, which it may refuse.
  bool must_claim = false;
  bool unscaled = false;
  bool overflowed = false;
  bool skipped = false;

  void refresh() {
    must_claim = parameters.refresh() || must_claim;
    if (must_claim && sharded) sharded->claim();
    must_claim = false;
  }

  void merge_aliases() {
    refresh();
    parameters.merge_aliases();
  }

  std::vector<at::Tensor> gradients() {
    merge_aliases();
    return sharded ? sharded->own_gradients() : parameters.gradients();
  }

  // The first wrapped model that has any of these parameters, if there is one.
  std::shared_ptr<detail::Replica> reducing_replica() const {
    const auto job = detail::Job::if_distributed();
    if (!job) return nullptr;
    for (const auto& replica : job->live_replicas()) {
      for (const auto& group : wrapped.param_groups()) {
        if (replica->reduces_any(group.params())) return replica;
      }
    }
    return nullptr;
  }

  // The job whose ranks all step these parameters, if there is one.
  std::shared_ptr<detail::Job> stepping_job() const {
    auto job = detail::Job::if_distributed();
    if (!job || sharded) return job;
    // During join() a finished rank may not step; the mean gradients then decide for all.
    return job->joining == nullptr && reducing_replica() ? job : nullptr;
  }

  void unscale() {
    detail::Joining* joining = current_join();
    if (joining != nullptr) joining->before_use(&wrapped, detail::Announcement::kStep);
    if (!scaler || unscaled) return;
    const at::NoGradGuard no_grad;
    const std::vector<at::Tensor> list = gradients();
    // A rank without batches has scaled no loss, but in join() it gets the others' gradients.
    const bool follows = joining != nullptr && joining->has_finished();
    overflowed =
        !list.empty() &&
        detail::unscale_and_check(list, follows ? scaler->scale() : scaler->scale_of_gradients());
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

  void apply() {
    const at::NoGradGuard no_grad;
    const Autocast exact(Precision::Float32);
    merge_aliases();
    if (sharded) {
      sharded->step();
    } else if (fused) {
      fused->step();
    } else {
      detail::complete_adagrad_state(wrapped);
      wrapped.step();
    }
  }

  c10::IValue state_dict(bool keep_whole) {
    const at::NoGradGuard no_grad;
    refresh();
    const detail::Dict dict =
        detail::export_optimizer(wrapped, [&](const at::Tensor& p, const at::Tensor& state) {
          if (state.is_sparse()) return state.to_dense();
          if (!sharded) return state;
          const at::Tensor whole = sharded->whole(p, state);
          return keep_whole ? whole : state;
        });
    if (scaler) dict.insert("loss_scaler", scaler->state());
    return dict;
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
  State& s = *state_;
  if (s.sharded) {
    s.merge_aliases();
    return s.sharded->clip_by_norm(max_norm, norm_type);
  }
  const std::vector<at::Tensor> gradients = s.gradients();
  // Unscaling has changed whatever the reduction saw.
  const auto replica = s.scaler ? nullptr : s.reducing_replica();
  const auto known = [&](size_t i) {
    return replica ? replica->norm_of(gradients[i]) : at::Tensor();
  };
  const auto [norm, factor] = detail::find_clipping(gradients, max_norm, norm_type, known, nullptr);
  detail::scale_gradients(gradients, factor);
  return norm;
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
  if (detail::Joining* joining = current_join())
    joining->before_use(&state_->wrapped, detail::Announcement::kZeroGrad);
  state_->forget_gradients();
  // Unlike the stock method, this also takes gradients that are views.
  for (const at::Tensor& parameter : state_->parameters.all()) {
    at::Tensor& gradient = parameter.mutable_grad();
    if (gradient.defined()) gradient = set_to_none ? at::Tensor() : gradient.detach().zero_();
  }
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
  return state_->state_dict(true);
}

c10::IValue detail::state_for_rank_zero(const Optimizer& optimizer) {
  Optimizer::State& s = *optimizer.state_;
  return s.state_dict(!s.sharded || s.sharded->job().rank() == 0);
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

void join(Optimizer& optimizer, const std::function<void()>& loop,
          const std::function<void()>& step) {
  detail::Joining::run(&*optimizer, loop, step ? step : [&] { optimizer.step(); });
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
