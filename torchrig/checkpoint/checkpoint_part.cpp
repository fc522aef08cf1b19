#include "torchrig/checkpoint/checkpoint_part.h"

#include "torchrig/core/private_access.h"
#include "torchrig/core/random.h"
#include "torchrig/core/values.h"
#include "torchrig/optim/master_weights.h"

namespace torchrig::detail {

// LibTorch's schedulers have no state_dict(). Their rates are in the optimizer; these are the rest.
using Plateau = torch::optim::ReduceLROnPlateauScheduler;
template struct Expose<struct StepCount, &torch::optim::LRScheduler::step_count_>;
template struct Expose<struct PlateauBest, &Plateau::best>;
template struct Expose<struct PlateauCooldown, &Plateau::cooldown_counter>;
template struct Expose<struct PlateauEpoch, &Plateau::last_epoch>;
template struct Expose<struct PlateauBadEpochs, &Plateau::num_bad_epochs>;

namespace {

template <typename... Numbers>
CheckpointPart scheduler_part(std::pair<const char*, Numbers*>... fields) {
  return {
      .kind = "scheduler",
      .get = [=] { return make_dict({{fields.first, static_cast<double>(*fields.second)}...}); },
      .set =
          [=](const c10::IValue& state) {
            ((*fields.second = static_cast<Numbers>(number_at(state, fields.first))), ...);
          }};
}

template <typename Tag, typename Owner>
auto field(const char* name, Owner& owner) {
  return std::pair(name, &(owner.*member_of(MemberTag<Tag>())));
}

}  // namespace

CheckpointPart checkpoint_part(const ModuleView& module) {
  return {.kind = "model", .module = module};
}

CheckpointPart checkpoint_part(const Ema& ema) {
  return {.kind = "ema", .module = ema.averages(), .ema = ema};
}

CheckpointPart checkpoint_part(Optimizer& optimizer) {
  return {.kind = "optimizer",
          .optimizer = &*optimizer,
          .wrapper = &optimizer,
          .set_aside = [&optimizer] { return set_state_aside(optimizer); }};
}

CheckpointPart checkpoint_part(torch::optim::Optimizer& optimizer) {
  const auto as_is = [](const at::Tensor& parameter, const at::Tensor& state) {
    if (state.sizes() != parameter.sizes())
      fail("This optimizer is sharded. Give Checkpoints its wrapper instead.");
    if (state.element_size() > parameter.element_size() && MasterWeights::is_narrow(parameter)) {
      fail(
          "The optimizer's state is wider than its parameters, so a resume would round it. If it "
          "has master weights, give Checkpoints its wrapper instead.");
    }
    return state;
  };
  const auto copy = [](const at::Tensor& parameter, const at::Tensor& saved) {
    return copy_laid_out_like(parameter, saved, parameter.scalar_type());
  };
  return {.kind = "optimizer",
          .get = [&optimizer, as_is] { return export_optimizer(optimizer, as_is); },
          .set = [&optimizer,
                  copy](const c10::IValue& state) { import_optimizer(optimizer, state, copy); },
          .optimizer = &optimizer,
          .set_aside = [&optimizer] { return set_stock_state_aside(optimizer); }};
}

CheckpointPart checkpoint_part(LoaderCore& loader) {
  // A loader that is not sharded has its own data, and so its own place, on each rank.
  return {.kind = "loader",
          .get = [&loader] { return loader.state_dict(); },
          .set = [&loader](const c10::IValue& state) { loader.load_state_dict(state); },
          .per_rank = true};
}

CheckpointPart checkpoint_part(torch::optim::LRScheduler& scheduler) {
  return scheduler_part(field<StepCount>("step_count", scheduler));
}

CheckpointPart checkpoint_part(Plateau& scheduler) {
  return scheduler_part(field<PlateauBest>("best", scheduler),
                        field<PlateauCooldown>("cooldown_counter", scheduler),
                        field<PlateauEpoch>("last_epoch", scheduler),
                        field<PlateauBadEpochs>("num_bad_epochs", scheduler));
}

c10::IValue random_state_value() {
  const RandomState state = get_random_state();
  return make_dict({{"cpu", state.cpu},
                    {"devices", state.devices},
                    {"engine", state.engine},
                    {"c_rand", state.c_rand}});
}

void set_random_state_value(const c10::IValue& value) {
  RandomState state{lookup(value, "cpu").toTensor(),
                    {},
                    lookup(value, "engine").toTensor(),
                    lookup(value, "c_rand").toTensor()};
  for (const c10::IValue& device : items_of(lookup(value, "devices"), "devices"))
    state.devices.push_back(device.toTensor());
  set_random_state(state);
}

}  // namespace torchrig::detail
