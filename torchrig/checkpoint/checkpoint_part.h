#pragma once

#include <functional>
#include <optional>
#include <string>

#include <ATen/core/ivalue.h>
#include <torch/optim/schedulers/lr_scheduler.h>
#include <torch/optim/schedulers/reduce_on_plateau_scheduler.h>

#include "torchrig/data/loader_core.h"
#include "torchrig/module/module_view.h"
#include "torchrig/optim/ema.h"
#include "torchrig/optim/optimizer.h"

#pragma GCC visibility push(default)
namespace torchrig::detail {

/// Something that a checkpoint saves and restores.
struct CheckpointPart {
  std::string kind;
  /// A module has a file of its own. All else goes through get and set.
  std::optional<ModuleView> module = {};
  std::function<c10::IValue()> get = {};
  std::function<void(const c10::IValue&)> set = {};
  /// Whether each rank saves it, without first comparing it with rank 0's.
  bool per_rank = false;
  /// Set if the part is an optimizer.
  torch::optim::Optimizer* optimizer = nullptr;
  /// Set if that is wrapped. Its state may be in shards, so it has neither `get` nor `set`.
  Optimizer* wrapper = nullptr;
  /// Set if `module` has an Ema's averages.
  std::optional<Ema> ema = {};
  /// Whether a checkpoint may lack it.
  bool may_be_new = false;
  /// Called before `set`, if it is there. It returns the way back, and spares a call of `get`.
  std::function<std::function<void()>()> set_aside = {};
};

CheckpointPart checkpoint_part(const ModuleView& module);
CheckpointPart checkpoint_part(const Ema& ema);
CheckpointPart checkpoint_part(Optimizer& optimizer);
CheckpointPart checkpoint_part(torch::optim::Optimizer& optimizer);
CheckpointPart checkpoint_part(LoaderCore& loader);
CheckpointPart checkpoint_part(torch::optim::LRScheduler& scheduler);
CheckpointPart checkpoint_part(torch::optim::ReduceLROnPlateauScheduler& scheduler);

/// This rank's generators, as a value.
c10::IValue random_state_value();
void set_random_state_value(const c10::IValue& value);

}  // namespace torchrig::detail
#pragma GCC visibility pop
