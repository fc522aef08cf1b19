#include "torchrig/optim/loss_scaler.h"

#include <cmath>

#include "torchrig/core/tensors.h"
#include "torchrig/core/values.h"

namespace torchrig::detail {

LossScaler::LossScaler(const LossScaleOptions& options)
    : options_(options), scale_(static_cast<float>(options.initial)) {
  const bool valid = std::isfinite(scale_) && scale_ > 0 && options.growth_factor > 1 &&
                     options.backoff_factor > 0 && options.backoff_factor < 1 &&
                     options.growth_interval > 0 &&
                     std::isnormal(static_cast<float>(options.minimum)) && options.minimum > 0;
  if (!valid) {
    fail(
        "LossScaleOptions need initial > 0, growth_factor > 1, 0 < backoff_factor < 1, "
        "growth_interval > 0 and minimum > 0.");
  }
}

void LossScaler::remove_user(const void* user) {
  --users_;
  stepped_.erase(user);
}

float LossScaler::scale_for_loss(const void* user) {
  if (stepped_.contains(user)) end_round();
  has_scaled_ = true;
  return scale_;
}

float LossScaler::scale_of_gradients() const {
  if (!has_scaled_) {
    fail(
        "In Float16 the gradients must come from optimizer.scale_loss(loss).backward(). If another "
        "optimizer scales the loss, name it in OptimizerOptions::share_scale_with.");
  }
  return scale_;
}

void LossScaler::record_step(const void* user, bool overflowed) {
  stepped_.insert(user);
  overflowed_ = overflowed_ || overflowed;
  if (stepped_.size() == users_) end_round();
}

bool LossScaler::back_off() {
  good_steps_ = 0;
  const auto lower =
      static_cast<float>(std::max(scale_ * options_.backoff_factor, options_.minimum));
  if (lower >= scale_) return false;
  scale_ = lower;
  return true;
}

void LossScaler::end_round() {
  if (overflowed_) {
    back_off();
  } else if (++good_steps_ >= options_.growth_interval) {
    const auto higher = static_cast<float>(scale_ * options_.growth_factor);
    if (std::isfinite(higher)) scale_ = higher;
    good_steps_ = 0;
  }
  stepped_.clear();
  overflowed_ = false;
}

c10::IValue LossScaler::state() const {
  // A state is taken between steps, when an open round is as good as ended.
  LossScaler settled = *this;
  if (!stepped_.empty()) settled.end_round();
  return make_dict({{"scale", double{settled.scale_}},
                    {"growth_factor", options_.growth_factor},
                    {"backoff_factor", options_.backoff_factor},
                    {"growth_interval", options_.growth_interval},
                    {"_growth_tracker", settled.good_steps_}});
}

void LossScaler::load(const c10::IValue& state) {
  LossScaler loaded({number_at(state, "scale"), number_at(state, "growth_factor"),
                     number_at(state, "backoff_factor"),
                     std::llround(number_at(state, "growth_interval")), options_.minimum});
  loaded.good_steps_ = std::llround(number_at(state, "_growth_tracker"));
  loaded.users_ = users_;
  *this = std::move(loaded);
}

bool unscale_and_check(at::TensorList gradients, float scale) {
  std::map<std::pair<std::string, at::ScalarType>, std::vector<at::Tensor>> batches;
  for (const at::Tensor& gradient : gradients) {
    if (gradient.scalar_type() == at::kHalf) {
      fail(
          "A float16 gradient cannot be unscaled without loss. Keep the parameters in float32, and "
          "let Autocast do the casting.");
    }
    const at::Tensor values = as_real(gradient.is_sparse() ? gradient._values() : gradient);
    if (values.numel() > 0)
      batches[{values.device().str(), values.scalar_type()}].push_back(values);
  }
  bool overflowed = false;
  for (const auto& entry : batches) {
    const auto options = entry.second[0].options().dtype(at::kFloat);
    at::Tensor found = at::zeros({}, options);
    at::_amp_foreach_non_finite_check_and_unscale_(entry.second, found,
                                                   at::full({}, 1.0 / scale, options));
    // The kernel checks before it multiplies, and a scale below 1 makes the values larger.
    if (scale < 1)
      at::_amp_foreach_non_finite_check_and_unscale_(entry.second, found, at::ones({}, options));
    overflowed = found.item<float>() != 0 || overflowed;
  }
  return overflowed;
}

}  // namespace torchrig::detail
