#pragma once

#include <functional>
#include <ranges>
#include <vector>

#include <torch/optim/optimizer.h>

#include "torchrig/core/tensors.h"

namespace torchrig::detail {

/// An optimizer's parameters, each once. Its groups may be changed, and ties made or moved, at any
/// time, so callers refresh() before they rely on them.
class SteppedParameters {
 public:
  explicit SteppedParameters(torch::optim::Optimizer& optimizer) : optimizer_(optimizer) {}

  /// Removes repeats from the groups. If anything has changed since the last call that returned, it
  /// passes the new list to `claim`, which may refuse it by throwing.
  void refresh(const std::function<void(std::vector<at::Tensor>)>& claim);

  /// Tensors that share memory are one parameter, whose gradient is the sum of theirs.
  void merge_aliases() const;

  /// A view of them, as the groups have them now.
  auto all() const {
    const auto of_group = [](const auto& group) -> const auto& { return group.params(); };
    return optimizer_.param_groups() | std::views::transform(of_group) | std::views::join;
  }

 private:
  using Identity = std::pair<const void*, Address>;

  static Identity identity_of(const at::Tensor& parameter);

  torch::optim::Optimizer& optimizer_;
  std::vector<Identity> known_;
  /// Each parameter that shares the memory of an earlier one, with that one.
  std::vector<std::pair<at::Tensor, at::Tensor>> aliases_;
};

}  // namespace torchrig::detail
