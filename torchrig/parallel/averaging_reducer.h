#pragma once

#include "torchrig/parallel/reducer.h"

namespace torchrig::detail {

class Replica;

/// Each rank steps whole parameters. Their replica, if they have one, has averaged the gradients by
/// the time that backward() returns. It may be made before or after this. Loose tensors among them
/// get a follower of that replica.
class AveragingReducer : public Reducer {
 public:
  using Reducer::Reducer;

  void claim(std::vector<at::Tensor> parameters) override {
    require_whole(parameters);
    parameters_ = std::move(parameters);
  }
  void cover_loose_tensors() override;
  void before_clearing() override;
  Gradients gradients(bool with_norms) override;
  void scale(const Gradients& gradients, const at::Tensor& factor) override;
  void step() override;

 private:
  std::shared_ptr<Team> team() const override;

  std::vector<std::shared_ptr<Replica>> followers_;
};

}  // namespace torchrig::detail
