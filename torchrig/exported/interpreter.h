#pragma once

#include "torchrig/graph/graph.h"
#include "torchrig/graph/layers.h"
#include "torchrig/variants/changes.h"

namespace torchrig::detail {

struct TokenPlan;

/// What is fixed for one call of a program. Backward keeps it, to run a part of that call again.
struct CallSetting {
  std::shared_ptr<const Graph> graph;
  std::shared_ptr<const Layers> layers;
  size_t value_count;
  c10::Device device;
  /// For each layer.
  std::vector<bool> is_training;
  /// Those of an adapter, or null. See Note [Adaptation].
  std::shared_ptr<const Changes> changes = {};
  /// Not null if the call is to leave out the padding. See Note [Real tokens].
  const TokenPlan* token_plan = nullptr;
};

/// Runs the setting's graph through the dispatcher, so autograd, autocast and interceptors see what
/// they would see of any module. It shares nothing with other calls.
std::vector<c10::IValue> interpret(const std::shared_ptr<const CallSetting>& setting,
                                   std::vector<c10::IValue> inputs);

}  // namespace torchrig::detail
