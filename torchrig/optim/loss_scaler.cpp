#include "torchrig/optim/loss_scaler.h"

#include <cmath>

#include "torchrig/core/streams.h"
#include "torchrig/core/tensors.h"
#include "torchrig/core/values.h"

namespace torchrig::detail {

LossScaler::LossScaler(const LossScaleOptions& options) : options_(options) {
  const auto initial = static_cast<float>(options.initial);
  const bool valid = std::isfinite(initial) && initial > 0 && options.growth_factor > 1 &&
                     options.backoff_factor > 0 && options.backoff_factor < 1 &&
                     options.growth_interval > 0 &&
                     std::isnormal(static_cast<float>(options.minimum)) && options.minimum > 0;
  if (!valid) {
    fail(
        "LossScaleOptions need initial > 0, growth_factor > 1, 0 < backoff_factor < 1, "
        "growth_interval > 0 and minimum > 0.");
  }
  const c10::InferenceMode for_graphs(false);
  scale_ = at::scalar_tensor(initial, at::kFloat);
  good_steps_ = at::zeros({}, at::kLong);
  overflows_ = at::zeros({}, at::kFloat);
}

void LossScaler::remove_user(const void* user) {
  --users_;
  stepped_.erase(user);
}

void LossScaler::follow_to(at::Device device) {
  if (!scale_.is_cpu() || device.is_cpu()) return;
  for (at::Tensor* tensor : {&scale_, &good_steps_, &overflows_})
    *tensor = scalar_on(device, *tensor);
}

at::Tensor LossScaler::scale_for_loss(const void* user, at::Device device) {
  follow_to(device);
  if (stepped_.contains(user)) end_round();
  has_scaled_ = true;
  return scalar_on(device, scale_);
}

void LossScaler::require_scaled_loss() const {
  if (!has_scaled_) {
    fail(
        "In Float16 the gradients must come from optimizer.scale_loss(loss).backward(). If another "
        "optimizer scales the loss, name it in OptimizerOptions::share_scale_with.");
  }
}

void LossScaler::record_step(const void* user, const at::Tensor& flag) {
  follow_to(flag.device());
  stepped_.insert(user);
  overflows_ = overflows_ + scalar_on(scale_.device(), flag);
  if (stepped_.size() == users_) end_round();
}

at::Tensor LossScaler::lowered() const {
  const at::Tensor lower = scale_.to(at::kDouble) * options_.backoff_factor;
  return at::minimum(scale_, lower.clamp_min(options_.minimum).to(at::kFloat));
}

bool LossScaler::back_off() {
  good_steps_ = at::zeros_like(good_steps_);
  const float before = scale();
  scale_ = lowered();
  return scale() < before;
}

void LossScaler::end_round() {
  const c10::InferenceMode for_graphs(false);
  const at::Tensor overflowed = overflows_.ne(0);
  const at::Tensor good_steps = good_steps_ + 1;
  const at::Tensor is_due = good_steps.ge(options_.growth_interval);
  const at::Tensor higher = (scale_.to(at::kDouble) * options_.growth_factor).to(at::kFloat);
  scale_ = at::where(overflowed, lowered(), at::where(is_due & higher.isfinite(), higher, scale_));
  good_steps_ = good_steps.masked_fill(overflowed | is_due, 0);
  overflows_ = at::zeros_like(overflows_);
  stepped_.clear();
}

c10::IValue LossScaler::state() const {
  // A state is taken between steps, when an open round is as good as ended.
  LossScaler settled = *this;
  if (!stepped_.empty()) settled.end_round();
  return make_dict({{"scale", double{settled.scale()}},
                    {"growth_factor", options_.growth_factor},
                    {"backoff_factor", options_.backoff_factor},
                    {"growth_interval", options_.growth_interval},
                    {"_growth_tracker", settled.good_steps_.item<int64_t>()}});
}

void LossScaler::load(const c10::IValue& state) {
  LossScaler loaded({number_at(state, "scale"), number_at(state, "growth_factor"),
                     number_at(state, "backoff_factor"),
                     std::llround(number_at(state, "growth_interval")), options_.minimum});
  loaded.good_steps_ =
      at::scalar_tensor(int64_t{std::llround(number_at(state, "_growth_tracker"))}, at::kLong);
  loaded.users_ = users_;
  *this = std::move(loaded);
}

at::Tensor LossScaler::unscale(at::TensorList gradients, at::Device device) {
  follow_to(device);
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
  const at::Tensor inverse = scale_.to(at::kDouble).reciprocal().to(at::kFloat);
  at::Tensor flag = at::zeros({}, at::dtype(at::kFloat).device(device));
  for (const auto& [kind, batch] : batches) {
    const at::Device own = batch[0].device();
    at::Tensor found = own == device ? flag : at::zeros({}, flag.options().device(own));
    at::_amp_foreach_non_finite_check_and_unscale_(batch, found, scalar_on(own, inverse));
    // The kernel checks before it multiplies, and a scale below 1 makes the values larger.
    if (std::min(options_.initial, options_.minimum) < 1)
      at::_amp_foreach_non_finite_check_and_unscale_(batch, found, at::ones_like(found));
    if (own != device) flag = at::maximum(flag, scalar_on(device, found));
  }
  return flag;
}

}  // namespace torchrig::detail
