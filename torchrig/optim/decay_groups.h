#pragma once

#include <memory>
#include <vector>

#include <torch/optim/optimizer.h>

#include "torchrig/module/parameters.h"

#pragma GCC visibility push(default)
namespace torchrig {

/// Two groups for a stock optimizer, both with `options`. The first has the trainable parameters of
/// two or more dimensions. The second has the rest, such as biases and the gains of normalisations,
/// and no weight decay.
template <typename Options>
std::vector<torch::optim::OptimizerParamGroup> weight_decay_groups(const ModuleView& module,
                                                                   const Options& options) {
  std::vector<at::Tensor> decayed;
  std::vector<at::Tensor> exempt;
  for (const at::Tensor& p : parameters(module, Only::Trainable))
    (p.dim() > 1 ? decayed : exempt).push_back(p);
  std::vector<torch::optim::OptimizerParamGroup> groups;
  groups.emplace_back(decayed, std::make_unique<Options>(options));
  groups.emplace_back(exempt, std::make_unique<Options>(Options(options).weight_decay(0)));
  return groups;
}

}  // namespace torchrig
#pragma GCC visibility pop
