#include "torchrig/optim/master_weights.h"

#include <ATen/ATen.h>

#include "torchrig/core/scope.h"
#include "torchrig/core/tensors.h"

namespace torchrig::detail {
namespace {

// Puts `to` where the group has `slot`, with its state.
void exchange_parameter(torch::optim::Optimizer& optimizer, at::Tensor& slot,
                        const at::Tensor& to) {
  auto& states = optimizer.state();
  if (const auto found = states.find(slot.unsafeGetTensorImpl()); found != states.end()) {
    auto state = std::move(found->second);
    states.erase(found);
    states[to.unsafeGetTensorImpl()] = std::move(state);
  }
  slot = to;
}

}  // namespace

void MasterWeights::follow(at::Tensor master, const at::Tensor& values) {
  at::where_out(master, master.to(values.scalar_type()).eq(values), master, values);
}

Dict MasterWeights::state(const torch::optim::Optimizer& optimizer, const StateMap& map) const {
  const Dict dict = make_dict();
  int64_t id = 0;
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      if (const at::Tensor master = find(parameter); master.defined())
        dict.insert(id, map(parameter, master));
      ++id;
    }
  }
  return dict;
}

MasterWeights MasterWeights::from_state(const torch::optim::Optimizer& optimizer,
                                        const c10::IValue& state, const StateMap& map) {
  MasterWeights masters;
  int64_t id = 0;
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      if (const c10::IValue saved = lookup(state, id++); saved.isTensor() && is_narrow(parameter))
        masters.set(parameter,
                    map(parameter, saved_for(parameter, saved.toTensor(), "master weight")));
    }
  }
  return masters;
}

at::Tensor MasterWeights::find(const at::Tensor& parameter) const {
  const auto found = masters_.find(parameter.unsafeGetTensorImpl());
  return found != masters_.end() && is_narrow(parameter) ? found->second : at::Tensor();
}

void MasterWeights::set(const at::Tensor& parameter, const at::Tensor& master) {
  masters_[parameter.unsafeGetTensorImpl()] = master;
}

at::Tensor MasterWeights::laid_out_like(const at::Tensor& parameter, const at::Tensor& values) {
  at::Tensor& master = masters_[parameter.unsafeGetTensorImpl()];
  if (!master.defined() || master.sizes() != values.sizes()) {
    master = values.detach().to(at::kFloat);
  } else if (master.device() != values.device() || !same_dense_layout(master, values)) {
    master = at::empty_like(values, at::kFloat).copy_(master);
  }
  return master;
}

void MasterWeights::step_in_place_of_parameters(torch::optim::Optimizer& optimizer,
                                                const std::function<void()>& step) {
  std::vector<std::pair<at::Tensor*, at::Tensor>> replaced;
  const AtExit put_back([&] {
    for (const auto& [slot, parameter] : replaced) {
      slot->mutable_grad().reset();
      exchange_parameter(optimizer, *slot, parameter);
    }
  });
  for (auto& group : optimizer.param_groups()) {
    for (at::Tensor& slot : group.params()) {
      if (!is_narrow(slot) || !slot.grad().defined()) continue;
      const at::Tensor master = laid_out_like(slot, slot);
      follow(master, slot);
      master.mutable_grad() = slot.grad().to(at::kFloat);
      change_state_tensors(optimizer, slot,
                           [](const at::Tensor& state) { return state.to(at::kFloat); });
      replaced.emplace_back(&slot, slot);
      exchange_parameter(optimizer, slot, master);
    }
  }
  step();
  for (const auto& [slot, parameter] : replaced) parameter.copy_(*slot);
}

}  // namespace torchrig::detail
