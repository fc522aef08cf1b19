#pragma once

#include "torchrig/parallel/reducer.h"

namespace torchrig::detail {

/// Each rank steps whole parameters. Their replica, if they have one, has averaged the gradients by
/// the time that backward() returns. It may be made before or after this.
class AveragingReducer : public Reducer {
 public:
  using Reducer::Reducer;

  void claim(std::vector<at::Tensor> parameters) override {
    require_whole(parameters);
    parameters_ = std::move(parameters);
  }
  Gradients gradients(bool with_norms) override;
  void scale(const Gradients& gradients, const at::Tensor& factor) override;
  void step() override;

 private:
  std::shared_ptr<Team> team() const override;
};

}  // namespace torchrig::detail
