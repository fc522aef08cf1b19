#include "torchrig/optim/fused_step.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/optim.h>
#include <torch/version.h>

#include "torchrig/core/gradients.h"
#include "torchrig/core/scope.h"
#include "torchrig/core/tensors.h"

namespace torchrig::detail {
namespace {

// The fused kernels walk memory and never look at strides, so other layouts give wrong values.
const at::Tensor& laid_out_like(const at::Tensor& values, at::Tensor& state, double initial = 0) {
  if (!state.defined()) {
    state = at::full_like(values, initial);
  } else if (state.dtype() != values.dtype() || state.device() != values.device() ||
             state.sizes() != values.sizes() || !same_dense_layout(state, values)) {
    state = at::empty_like(values).copy_(state);
  }
  return state;
}

template <typename Options, typename State>
class FusedStepOf : public FusedStep {
 public:
  explicit FusedStepOf(torch::optim::Optimizer& optimizer) : FusedStep(optimizer) {}

  void uncount([[maybe_unused]] void* key) const override {
    if constexpr (requires(State state) { state.step(); }) {
      const auto found = optimizer().state().find(key);
      if (found != optimizer().state().end()) --static_cast<State&>(*found->second).step();
    }
  }

 protected:
  const Options& options(size_t group) const {
    return static_cast<const Options&>(optimizer().param_groups()[group].options());
  }
  State& state_of(const at::Tensor& parameter) const {
    auto& state = optimizer().state()[parameter.unsafeGetTensorImpl()];
    if (!state) state = std::make_unique<State>();
    return static_cast<State&>(*state);
  }
};

template <typename Options, typename State>
class FusedAdam : public FusedStepOf<Options, State> {
 public:
  using FusedStepOf<Options, State>::FusedStepOf;

  void advance_state(const at::Tensor& parameter, StepItem& item) const override {
    State& state = this->state_of(parameter);
    item.state[0] = laid_out_like(item.values, state.exp_avg());
    item.state[1] = laid_out_like(item.values, state.exp_avg_sq());
    if (this->options(item.group).amsgrad())
      item.state[2] = laid_out_like(item.values, state.max_exp_avg_sq());
    item.step = ++state.step();
  }

  void run(const FusedStep::Batch& b) const override {
    const Options& o = this->options(b.group);
    const auto [beta1, beta2] = o.betas();
    if constexpr (std::is_same_v<Options, torch::optim::AdamWOptions>) {
      at::_fused_adamw_(b.values, b.gradients, b.state[0], b.state[1], b.state[2], b.steps, o.lr(),
                        beta1, beta2, o.weight_decay(), o.eps(), o.amsgrad(), /*maximize=*/false,
                        /*grad_scale=*/{}, b.skip);
    } else {
      at::_fused_adam_(b.values, b.gradients, b.state[0], b.state[1], b.state[2], b.steps, o.lr(),
                       beta1, beta2, o.weight_decay(), o.eps(), o.amsgrad(), /*maximize=*/false,
                       /*grad_scale=*/{}, b.skip);
    }
  }
};

// Without a momentum it has no state.
class FusedSgd : public FusedStepOf<torch::optim::SGDOptions, torch::optim::SGDParamState> {
 public:
  using FusedStepOf::FusedStepOf;

  void advance_state(const at::Tensor& parameter, StepItem& item) const override {
    if (options(item.group).momentum() == 0) return;
    at::Tensor& buffer = state_of(parameter).momentum_buffer();
    item.step = buffer.defined() ? 2 : 1;
    item.state[0] = laid_out_like(item.values, buffer);
  }

  // A buffer of zeros does what no buffer does, except that its first term is dampened.
  bool can_undo(const at::Tensor& parameter, size_t group) const override {
    return options(group).momentum() == 0 || options(group).dampening() == 0 ||
           optimizer().state().count(parameter.unsafeGetTensorImpl()) > 0;
  }

  void run(const Batch& b) const override {
    // Before LibTorch 2.14, the CPU's kernel leaves most values of a 16-bit tensor unchanged.
    constexpr bool kSkips16Bits = TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 14;
    if (!kSkips16Bits || !b.values[0].is_cpu() || b.values[0].element_size() != 2) {
      run_kernel(b);
      return;
    }
    for (size_t i = 0; i < b.values.size(); ++i) {
      Batch wide{
          b.group, b.is_first_step, {b.values[i].to(at::kFloat)}, {b.gradients[i].to(at::kFloat)}};
      if (!b.state[0].empty()) wide.state[0] = {b.state[0][i].to(at::kFloat)};
      run_kernel(wide);
      b.values[i].copy_(wide.values[0]);
      if (!b.state[0].empty()) b.state[0][i].copy_(wide.state[0][0]);
    }
  }

 private:
  void run_kernel(const Batch& b) const {
    const auto& o = options(b.group);
    at::_fused_sgd_(b.values, b.gradients, b.state[0], o.weight_decay(), o.momentum(), o.lr(),
                    o.dampening(), o.nesterov(), /*maximize=*/false, b.is_first_step,
                    /*grad_scale=*/{}, b.skip);
  }
};

class FusedAdagrad
    : public FusedStepOf<torch::optim::AdagradOptions, torch::optim::AdagradParamState> {
 public:
  using FusedStepOf::FusedStepOf;

  void advance_state(const at::Tensor& parameter, StepItem& item) const override {
    auto& state = state_of(parameter);
    item.state[0] =
        laid_out_like(item.values, state.sum(), options(item.group).initial_accumulator_value());
    item.step = ++state.step();
  }

  void run(const Batch& b) const override {
    const auto& o = options(b.group);
    at::_fused_adagrad_(b.values, b.gradients, b.state[0], b.steps, o.lr(), o.lr_decay(),
                        o.weight_decay(), o.eps(),
                        /*maximize=*/false, /*grad_scale=*/{}, b.skip);
  }
};

bool has_fused_kernels(const at::Tensor& parameter) {
  if (!parameter.is_privateuseone()) return parameter.is_cpu() || parameter.is_cuda();
  static const bool has_all =
      std::ranges::all_of(std::array{"adam", "adamw", "sgd", "adagrad"}, [](const char* name) {
        return c10::Dispatcher::singleton()
            .findSchemaOrThrow(c10::str("aten::_fused_", name, '_').c_str(), "")
            .hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1);
      });
  return has_all;
}

}  // namespace

std::unique_ptr<FusedStep> FusedStep::for_optimizer(torch::optim::Optimizer& optimizer) {
  namespace stock = torch::optim;
  const std::type_info& type = typeid(optimizer);
  if (type == typeid(stock::AdamW)) {
    return std::make_unique<FusedAdam<stock::AdamWOptions, stock::AdamWParamState>>(optimizer);
  }
  if (type == typeid(stock::Adam)) {
    return std::make_unique<FusedAdam<stock::AdamOptions, stock::AdamParamState>>(optimizer);
  }
  if (type == typeid(stock::SGD)) return std::make_unique<FusedSgd>(optimizer);
  if (type == typeid(stock::Adagrad)) return std::make_unique<FusedAdagrad>(optimizer);
  return nullptr;
}

bool FusedStep::supports(const at::Tensor& parameter) {
  const at::ScalarType dtype = parameter.scalar_type();
  return has_fused_kernels(parameter) && parameter.layout() == at::kStrided &&
         parameter.is_non_overlapping_and_dense() &&
         (dtype == at::kFloat || dtype == at::kDouble || dtype == at::kBFloat16 ||
          dtype == at::kHalf);
}

bool FusedStep::can_skip_on(at::Device device) const {
  for (size_t g = 0; g < optimizer_.param_groups().size(); ++g) {
    for (const at::Tensor& p : optimizer_.param_groups()[g].params()) {
      if (p.grad().defined() &&
          (p.device() != device || p.grad().is_sparse() || !supports(p) || !can_undo(p, g)))
        return false;
    }
  }
  return true;
}

void FusedStep::advance(const at::Tensor& parameter, StepItem& item) const {
  advance_state(parameter, item);
  if (open_ != nullptr) item.doubts = open_->count(parameter);
}

void FusedStep::apply(const std::vector<StepItem>& items) const {
  struct Keyed {
    int64_t step;
    SkippedSteps::Doubts doubts;
    at::Tensor step_tensor;
    Batch batch;
  };
  std::vector<Keyed> batches;
  for (const StepItem& item : items) {
    if (item.values.numel() == 0) continue;
    auto found = std::find_if(batches.rbegin(), batches.rend(), [&](const Keyed& keyed) {
      const at::Tensor& first = keyed.batch.values[0];
      return keyed.batch.group == item.group && keyed.step == item.step &&
             keyed.doubts == item.doubts && first.dtype() == item.values.dtype() &&
             first.device() == item.values.device();
    });
    if (found == batches.rend()) {
      batches.push_back(
          {item.step,
           item.doubts,
           at::scalar_tensor(item.step, at::dtype(at::kFloat).device(item.values.device())),
           {.group = item.group, .is_first_step = item.step == 1}});
      found = batches.rbegin();
      if (open_ != nullptr) {
        open_->correct(found->step_tensor, item.doubts);
        found->batch.skip = open_->flag();
      }
    }
    Batch& batch = found->batch;
    batch.values.push_back(item.values);
    batch.gradients.push_back(item.gradient);
    batch.steps.push_back(found->step_tensor);
    for (size_t k = 0; k < item.state.size() && item.state[k].defined(); ++k)
      batch.state[k].push_back(item.state[k]);
  }
  for (const Keyed& keyed : batches) run(keyed.batch);
}

void FusedStep::step() const {
  std::vector<StepItem> items;
  bool has_rest = false;
  for (size_t g = 0; g < optimizer_.param_groups().size(); ++g) {
    for (const at::Tensor& p : optimizer_.param_groups()[g].params()) {
      if (!p.grad().defined()) continue;
      if (p.grad().is_sparse() || !supports(p)) {
        has_rest = true;
        continue;
      }
      advance(p,
              items.emplace_back(StepItem{.values = p, .gradient = dense_gradient(p), .group = g}));
    }
  }
  if (has_rest) {
    // The stock step sees only the gradients that the fused one cannot take.
    std::vector<at::Tensor> hidden;
    hidden.reserve(items.size());
    for (const auto& item : items) hidden.push_back(std::exchange(item.values.mutable_grad(), {}));
    const AtExit restore([&] {
      for (size_t i = 0; i < items.size(); ++i) items[i].values.mutable_grad() = hidden[i];
    });
    complete_adagrad_state(optimizer_);
    optimizer_.step();
  }
  apply(items);
  // The fused kernels leave versions alone, which would hide a backward pass through old weights.
  for (const auto& item : items) item.values.unsafeGetTensorImpl()->bump_version();
}

void complete_adagrad_state(torch::optim::Optimizer& optimizer) {
  if (dynamic_cast<torch::optim::Adagrad*>(&optimizer) == nullptr) return;
  for (const auto& group : optimizer.param_groups()) {
    const auto& options = static_cast<const torch::optim::AdagradOptions&>(group.options());
    for (const at::Tensor& parameter : group.params()) {
      auto& state = optimizer.state()[parameter.unsafeGetTensorImpl()];
      if (state) continue;
      auto made = std::make_unique<torch::optim::AdagradParamState>();
      made->sum(at::full_like(parameter.detach(), options.initial_accumulator_value()));
      state = std::move(made);
    }
  }
}

}  // namespace torchrig::detail
