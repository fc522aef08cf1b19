#pragma once

#include <functional>
#include <unordered_map>

#include "torchrig/optim/optimizer_state.h"

namespace torchrig::detail {

/// Float32 copies of an optimizer's 16-bit parameters, or of this rank's shards of them. A step
/// changes the master and rounds it into the parameter, so that small updates add up.
///
/// A program may write to a parameter at any time, through handles that no version counts. So
/// before each step, a master that no longer rounds to its parameter's element takes that element.
class MasterWeights {
 public:
  static bool is_narrow(const at::Tensor& parameter) {
    return parameter.scalar_type() == at::kBFloat16 || parameter.scalar_type() == at::kHalf;
  }

  /// Makes a part of a master agree with the same part of its parameter.
  static void follow(at::Tensor master, const at::Tensor& values);

  /// The masters by their parameters' numbers in the optimizer, and back. `map` is as for
  /// export_optimizer() and import_optimizer().
  Dict state(const torch::optim::Optimizer& optimizer, const StateMap& map) const;
  static MasterWeights from_state(const torch::optim::Optimizer& optimizer,
                                  const c10::IValue& state, const StateMap& map);

  /// Undefined if the parameter has none yet.
  at::Tensor find(const at::Tensor& parameter) const;
  void set(const at::Tensor& parameter, const at::Tensor& master);
  /// The master of `values`, which is the parameter or its shard, and in their layout.
  at::Tensor laid_out_like(const at::Tensor& parameter, const at::Tensor& values);

  /// Calls `step` while the optimizer has the masters in place of their parameters, with the
  /// gradients and the state of those.
  void step_in_place_of_parameters(torch::optim::Optimizer& optimizer,
                                   const std::function<void()>& step);

 private:
  std::unordered_map<const void*, at::Tensor> masters_;
};

}  // namespace torchrig::detail
