#pragma once

#include "torchrig/c_api/model.h"
#include "torchrig/optim/optimizer.h"

namespace torchrig::c_api {

/// What an optimizer's handle shares with checkpoints.
struct Stepper {
  std::shared_ptr<Model> model;
  std::unique_ptr<torch::optim::Optimizer> stock;
  /// 0 is no clipping.
  double max_grad_norm;
  Optimizer optimizer{*stock};
};

}  // namespace torchrig::c_api

struct torchrig_optimizer : torchrig::c_api::Handle<0x6d6974706f2e6772> {
  static constexpr const char* kTypeName = "torchrig_optimizer";
  std::shared_ptr<torchrig::c_api::Stepper> shared;
};
