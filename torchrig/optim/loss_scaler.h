#pragma once

#include <set>

#include "torchrig/optim/optimizer.h"

namespace torchrig::detail {

/// The scale of torch.amp.GradScaler, for the optimizers that share it. A round ends, and the
/// scale changes, once all of them have stepped, or when one of them starts on another step.
/// The scale is the same on all ranks, and is never lowered past its minimum.
///
/// It lives in tensors, which move to the first device that it works for. Only the calls that
/// return a number wait for that device. A flag is a float32 scalar, 1 for an overflow.
class LossScaler {
 public:
  explicit LossScaler(const LossScaleOptions& options);

  void add_user() { ++users_; }
  void remove_user(const void* user);

  /// The scale for a loss of `user`, on that loss's device.
  at::Tensor scale_for_loss(const void* user, at::Device device);
  /// Throws unless a loss has been scaled.
  void require_scaled_loss() const;
  /// Divides gradients in place by the scale. Returns a flag on `device`.
  at::Tensor unscale(at::TensorList gradients, at::Device device);
  void record_step(const void* user, const at::Tensor& flag);
  /// Lowers the scale at once. False if it can go no lower.
  bool back_off();

  float scale() const { return scale_.item<float>(); }
  /// In the layout of GradScaler.state_dict().
  c10::IValue state() const;
  void load(const c10::IValue& state);

 private:
  void follow_to(at::Device device);
  at::Tensor lowered() const;
  void end_round();

  LossScaleOptions options_;
  // These are replaced, never written to: a graph or a copy of the scaler may hold them.
  at::Tensor scale_;
  at::Tensor good_steps_;
  at::Tensor overflows_;  ///< The sum of this round's flags.
  size_t users_ = 0;
  std::set<const void*> stepped_;
  bool has_scaled_ = false;
};

}  // namespace torchrig::detail
