#include "torchrig/optim/optimizer.h"

#include "torchrig/core/unset.h"
#include "torchrig/core/warnings.h"
#include "torchrig/optim/clipping.h"
#include "torchrig/optim/initial_rates.h"
#include "torchrig/optim/loss_scaler.h"
#include "torchrig/optim/optimizer_state.h"
#include "torchrig/optim/stepped_parameters.h"
#include "torchrig/optim/stock_stepper.h"
#include "torchrig/sharding/fully_sharded_reducer.h"

namespace torchrig {
namespace {

// Twice what the default scale needs to fall to its minimum.
constexpr int64_t kSkipsToWarnOf = 32;

}  // namespace

// A step is: unscale(), which may come earlier, then apply(). All that concerns other ranks is in
// `reducer`. One thread uses it at a time.
struct Optimizer::State {
  State(torch::optim::Optimizer& optimizer, const OptimizerOptions& options)
      : wrapped(optimizer),
        precision(options.precision),
        stepper(optimizer, options.fused, options.master_weights) {}

  torch::optim::Optimizer& wrapped;
  Precision precision;
  detail::SteppedParameters parameters{wrapped};
  detail::StockStepper stepper;
  std::shared_ptr<detail::Reducer> reducer;
  std::shared_ptr<detail::LossScaler> scaler;

  std::map<size_t, c10::IValue> loaded_fused;
  detail::SkippedSteps skipped{[this](void* key) { stepper.fused()->uncount(key); }};
  bool has_warned_of_skips = false;

  // Of the present gradients, and only with a scaler.
  bool unscaled = false;
  at::Tensor overflow_flag;

  void refresh() {
    parameters.refresh([&](std::vector<at::Tensor> list) { reducer->claim(std::move(list)); });
  }

  // Makes the gradients ready to be read: one for each parameter, and without the loss scale.
  void unscale() {
    const at::NoGradGuard no_grad;
    refresh();
    // A layer that forward() never calls would otherwise be found only by the first save.
    if (detail::any_is_unset()) std::ranges::for_each(parameters.all(), &detail::require_values);
    reducer->before_use();
    parameters.merge_aliases();
    if (!scaler || unscaled) return;
    const std::vector<at::Tensor> list = reducer->gradients(false).tensors;
    // A rank without batches has scaled no loss, but in join() it gets the others' gradients.
    if (!list.empty() && !reducer->has_finished()) scaler->require_scaled_loss();
    const at::Tensor here = scaler->unscale(list, reducer->device());
    unscaled = true;
    overflow_flag = reducer->on_any_rank(here);
  }

  bool overflowed() const { return scaler && overflow_flag.item<float>() != 0; }

  void apply() const {
    const at::NoGradGuard no_grad;
    const Autocast exact(Precision::Float32);
    reducer->step();
  }

  void apply_unless_overflowed() {
    detail::FusedStep* fused = stepper.fused();
    // See Note [Steps in doubt].
    if (scaler && fused != nullptr && detail::has_streams(overflow_flag.device()) &&
        fused->can_skip_on(overflow_flag.device())) {
      skipped.open(overflow_flag);
      fused->skip_by(&skipped);
      const detail::AtExit close([&] { fused->skip_by(nullptr); });
      apply();
      return;
    }
    skipped.settle(true);
    const bool skips = overflowed();
    if (!skips) apply();
    skipped.add(skips);
  }

  void end_step(const Optimizer* owner) {
    unscaled = false;
    if (!scaler) return;
    scaler->record_step(owner, overflow_flag);
    if (skipped.most_in_a_row() < kSkipsToWarnOf || std::exchange(has_warned_of_skips, true) ||
        !reducer->is_first_rank()) {
      return;
    }
    warn(detail::concat(
        "The last ", kSkipsToWarnOf,
        " steps were skipped: the gradients are not finite, even with a loss scale of ",
        scaler->scale(),
        ". The model has diverged, or needs more range than float16. Try Precision::BFloat16, or a "
        "lower LossScaleOptions::minimum."));
  }

  // Without `note`, sharded tensors are gathered.
  c10::IValue state_dict(const detail::NoteShard& note) {
    const at::NoGradGuard no_grad;
    refresh();
    skipped.settle(true);
    const auto map = [&](const at::Tensor& parameter, const at::Tensor& state) {
      if (state.is_sparse()) return state.to_dense();
      return note && reducer->is_sharded() ? note(parameter, state)
                                           : reducer->whole_state(parameter, state);
    };
    const detail::Dict dict = detail::export_optimizer(wrapped, map);
    if (!note) mark_fused(dict);
    if (scaler) dict.insert("loss_scaler", scaler->state());
    if (stepper.masters() != nullptr)
      dict.insert("master_weights", stepper.masters()->state(wrapped, map));
    return dict;
  }

  // Python takes each group's `fused` from the state that it loads, and is slower without it.
  void mark_fused(const detail::Dict& dict) const {
    const c10::IValue groups = detail::lookup(dict, "param_groups");
    for (size_t g = 0; groups.isList() && g < groups.toListRef().size(); ++g) {
      const bool fusable =
          std::ranges::all_of(wrapped.param_groups()[g].params(), [](const at::Tensor& p) {
            return p.is_floating_point() && !(p.grad().defined() && p.grad().is_sparse());
          });
      const detail::Dict group = groups.toListRef()[g].toGenericDict();
      if (const auto loaded = loaded_fused.find(g); loaded != loaded_fused.end()) {
        group.insert("fused", loaded->second);
      } else if (stepper.is_fused() && fusable) {
        group.insert("fused", true);
      }
    }
  }

  void remember_fused(const c10::IValue& state) {
    const c10::IValue groups = detail::lookup(state, "param_groups");
    for (size_t g = 0; groups.isList() && g < groups.toListRef().size(); ++g) {
      if (const detail::Dict group = groups.toListRef()[g].toGenericDict(); group.contains("fused"))
        loaded_fused[g] = group.at("fused");
    }
  }

  // What this rank keeps of a saved tensor of state.
  at::Tensor kept_part(const at::Tensor& parameter, at::Tensor saved,
                       const detail::ReadShard& read) const {
    const at::ScalarType dtype = stepper.state_dtype(parameter);
    if (saved.is_meta() && read) {
      if (reducer->is_sharded() && detail::same_dense_layout(saved, parameter)) {
        const detail::Range own = reducer->kept_range(saved.numel());
        return read(saved, own.begin, own.end).to(parameter.device(), dtype);
      }
      saved = read(saved, 0, saved.numel()).as_strided(saved.sizes(), saved.strides());
    }
    return reducer->kept_state(detail::copy_laid_out_like(parameter, saved, dtype));
  }

  void load(const c10::IValue& state, const detail::ReadShard& read) {
    const at::NoGradGuard no_grad;
    refresh();
    skipped.settle(true);
    const auto map = [&](const at::Tensor& parameter, const at::Tensor& saved) {
      return kept_part(parameter, saved, read);
    };
    const c10::IValue saved_masters = detail::lookup(state, "master_weights");
    detail::MasterWeights masters;
    if (stepper.masters() != nullptr) {
      masters = detail::MasterWeights::from_state(wrapped, saved_masters, map);
    } else if (!saved_masters.isNone()) {
      rank_zero_warn(
          "The optimizer's state was saved with master weights, whose precision is lost without "
          "OptimizerOptions::master_weights.");
    }
    detail::import_optimizer(wrapped, state, map);
    remember_fused(state);
    if (stepper.masters() != nullptr) *stepper.masters() = std::move(masters);
    if (const auto saved = detail::lookup(state, "loss_scaler"); scaler && !saved.isNone())
      scaler->load(saved);
    unscaled = false;
  }

  at::Tensor evaluate_until_finite(const Closure& closure) {
    while (true) {
      unscaled = false;
      const at::Tensor loss = closure();
      unscale();
      // A line search must decide alike on all ranks.
      if (!overflowed()) return reducer->mean_loss(loss);
      if (!scaler->back_off()) {
        detail::fail(
            "The closure's gradients are not finite even with the lowest loss scale. The model has "
            "diverged, or needs more range than float16: try Precision::BFloat16.");
      }
    }
  }
};

Optimizer::Optimizer(torch::optim::Optimizer& optimizer, const OptimizerOptions& options)
    : state_(std::make_unique<State>(optimizer, options)) {
  State& s = *state_;
  if (options.sharded && !s.stepper.is_fused()) {
    detail::fail(
        "OptimizerOptions::sharded needs a fused step, which SGD, Adam, AdamW and Adagrad have.");
  }
  if (options.master_weights && !detail::is_first_order(optimizer)) {
    detail::fail("OptimizerOptions::master_weights needs SGD, Adam, AdamW, Adagrad or RMSprop.");
  }
  if (options.share_scale_with != nullptr)
    s.precision = options.share_scale_with->state_->precision;
  if (options.master_weights && s.precision == Precision::Float16) {
    detail::fail(
        "OptimizerOptions::master_weights cannot go with loss scaling, since 16-bit gradients "
        "would vanish as they are unscaled. Use a bfloat16 module, or a float32 one with Float16.");
  }
  std::vector<at::Tensor> parameters;
  std::ranges::copy(s.parameters.all(), std::back_inserter(parameters));
  if (std::ranges::none_of(parameters,
                           [](const at::Tensor& p) { return detail::Share::of(p) != nullptr; })) {
    s.reducer = detail::Reducer::make(s.stepper, parameters, options.sharded, options.communicator);
  } else if (detail::is_first_order(optimizer)) {
    s.reducer = std::make_shared<detail::FullyShardedReducer>(s.stepper);
  } else {
    detail::fail(detail::class_of(optimizer),
                 " cannot step a fully sharded model, since it may need whole weights. Use SGD, "
                 "Adam, AdamW, Adagrad or RMSprop, or make_ddp().");
  }
  s.refresh();
  s.reducer->cover_loose_tensors();
  if (s.reducer->is_sharded()) {
    const auto as_is = [](const at::Tensor& /*parameter*/, const at::Tensor& state) {
      return state;
    };
    load_state_dict(detail::export_optimizer(optimizer, as_is));
  }
  if (options.share_scale_with != nullptr) {
    s.scaler = options.share_scale_with->state_->scaler;
  } else if (options.precision == Precision::Float16) {
    s.scaler = std::make_shared<detail::LossScaler>(options.loss_scale);
  }
  detail::note_untrained_rates(optimizer);
  if (s.scaler) s.scaler->add_user();
}

Optimizer::~Optimizer() {
  if (state_->scaler) state_->scaler->remove_user(this);
  try {
    state_->skipped.settle(true);
  } catch (const std::exception& error) {
    warn("The optimizer's counts of steps may be too high. " + detail::reason(error));
  }
}

Autocast Optimizer::autocast() const {
  return Autocast(state_->precision);
}

at::Tensor Optimizer::scale_loss(const at::Tensor& loss) {
  State& s = *state_;
  if (s.unscaled) {
    detail::fail(
        "These gradients were already unscaled or clipped, so no more can be added. Clip after "
        "the last backward(), or call zero_grad() on the wrapper first.");
  }
  if (!s.scaler) return loss;
  return loss.to(at::promote_types(loss.scalar_type(), at::kFloat)) *
         s.scaler->scale_for_loss(this, loss.device());
}

void Optimizer::unscale() {
  state_->unscale();
}

at::Tensor Optimizer::clip_grad_norm(double max_norm, double norm_type) {
  unscale();
  const at::NoGradGuard no_grad;
  return detail::clip_by_norm(*state_->reducer, max_norm, norm_type, !state_->scaler);
}

void Optimizer::clip_grad_value(double max_value) {
  unscale();
  const at::NoGradGuard no_grad;
  detail::clip_by_value(*state_->reducer, max_value);
}

void Optimizer::step() {
  State& s = *state_;
  s.unscale();
  s.apply_unless_overflowed();
  s.end_step(this);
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
  s.skipped.add(false);
  s.overflow_flag = at::zeros({}, at::kFloat);
  s.end_step(this);
  return loss;
}

void Optimizer::zero_grad(bool set_to_none) {
  state_->reducer->before_clearing();
  state_->unscaled = false;
  // Unlike the stock method, this also takes gradients that are views.
  for (const at::Tensor& parameter : state_->parameters.all()) {
    if (state_->reducer->clear(parameter, set_to_none)) continue;
    at::Tensor& gradient = parameter.mutable_grad();
    if (gradient.defined()) gradient = set_to_none ? at::Tensor() : gradient.detach().zero_();
  }
}

bool Optimizer::step_was_skipped() const {
  state_->skipped.settle(true);
  return state_->skipped.in_a_row() > 0;
}

double Optimizer::loss_scale() const {
  return state_->scaler ? state_->scaler->scale() : 1;
}

void Optimizer::add_param_group(const torch::optim::OptimizerParamGroup& group) {
  state_->wrapped.add_param_group(group);
  detail::note_untrained_rates(state_->wrapped);
  detail::schedule_last_group(state_->wrapped);
  state_->refresh();
  state_->reducer->cover_loose_tensors();
}

std::vector<torch::optim::OptimizerParamGroup>& Optimizer::param_groups() const {
  return state_->wrapped.param_groups();
}

c10::IValue Optimizer::state_dict() const {
  return state_->state_dict({});
}

c10::IValue detail::state_in_shards(const Optimizer& optimizer, const NoteShard& note) {
  return optimizer.state_->state_dict(note);
}

void detail::load_state_in_shards(Optimizer& optimizer, const c10::IValue& state,
                                  const ReadShard& read) {
  optimizer.state_->load(state, read);
}

std::function<void()> detail::set_state_aside(Optimizer& optimizer) {
  Optimizer::State& s = *optimizer.state_;
  s.refresh();
  s.skipped.settle(true);
  return [&s, put_back = set_stock_state_aside(s.wrapped), unscaled = s.unscaled,
          scaler = s.scaler ? std::optional(*s.scaler) : std::nullopt,
          masters = s.stepper.masters() != nullptr ? *s.stepper.masters() : MasterWeights()] {
    put_back();
    if (s.stepper.masters() != nullptr) *s.stepper.masters() = masters;
    s.unscaled = unscaled;
    if (scaler) *s.scaler = *scaler;
  };
}

void Optimizer::load_state_dict(const c10::IValue& state) {
  state_->load(state, {});
}

torch::optim::Optimizer& Optimizer::operator*() const {
  return state_->wrapped;
}

void join(Optimizer& optimizer, const std::function<void()>& loop,
          const std::function<void()>& step) {
  optimizer.state_->refresh();
  optimizer.state_->reducer->cover_loose_tensors();
  optimizer.state_->reducer->join(loop, step ? step : [&] { optimizer.step(); });
}

std::ostream& operator<<(std::ostream& out, const Optimizer& optimizer) {
  const Optimizer::State& s = *optimizer.state_;
  constexpr std::array kPrecisions{"fp32", "bf16", "fp16"};
  out << detail::describe_optimizer(s.wrapped) << "\n  "
      << kPrecisions[static_cast<size_t>(s.precision)];
  if (s.scaler) out << ", loss scale " << s.scaler->scale();
  return out << (s.stepper.is_fused() ? ", fused" : "")
             << (s.stepper.masters() != nullptr ? ", master weights" : "")
             << (s.reducer->is_sharded() ? ", sharded" : "");
}

}  // namespace torchrig
