#pragma once

#include <set>

#include "torchrig/optim/optimizer.h"

namespace torchrig::detail {

/// The scale of torch.amp.GradScaler, for the optimizers that share it. A round ends, and the
/// scale changes, once all of them have stepped, or when one of them starts on another step.
/// The scale is the same on all ranks, and is never lowered past its minimum.
class LossScaler {
 public:
  explicit LossScaler(const LossScaleOptions& options);

  void add_user() { ++users_; }
  void remove_user(const void* user);

  /// The scale for a loss of `user`.
  float scale_for_loss(const void* user);
  /// The scale that the gradients of `user` carry.
  float scale_of_gradients() const;
  void record_step(const void* user, bool overflowed);
  /// Lowers the scale at once. False if it can go no lower.
  bool back_off();

  float scale() const { return scale_; }
  /// In the layout of GradScaler.state_dict().
  c10::IValue state() const;
  void load(const c10::IValue& state);

 private:
  void end_round();

  LossScaleOptions options_;
  float scale_;
  int64_t good_steps_ = 0;
  size_t users_ = 0;
  std::set<const void*> stepped_;
  bool overflowed_ = false;
  bool has_scaled_ = false;
};

/// Multiplies gradients in place by 1 / scale. Returns whether any value is infinite or NaN.
bool unscale_and_check(at::TensorList gradients, float scale);

}  // namespace torchrig::detail
