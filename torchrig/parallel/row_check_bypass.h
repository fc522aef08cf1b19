#pragma once

#include <torch/nn/module.h>

namespace torchrig::detail {

/// Lets a batch with one value a channel through a stock BatchNorm layer, since the batch of all
/// ranks is larger. This is the only code that changes a layer's mode behind the program's back.
///
/// The layer refuses such a batch before it calls aten::batch_norm, but only in training mode, and
/// it reads that flag once more after it has counted the batch. So from the count to the operator
/// the flag is off. Only LibTorch's own forward() runs in between: a subclass is left alone, no
/// train() is called, and any other operator, or the end of the scope, turns the flag on again.
///
/// It belongs to the one thread that is running the module in training mode.
class RowCheckBypass {
 public:
  /// Call after `counter` was incremented, with the module that has it.
  void begin(torch::nn::Module* layer, const at::Tensor& counter);
  /// Returns whether a layer's flag was off.
  bool end() noexcept;

 private:
  torch::nn::Module* layer_ = nullptr;
};

}  // namespace torchrig::detail
