#include "torchrig/sharding/gradient_share.h"

#include <ATen/ATen.h>

#include "torchrig/core/gradients.h"
#include "torchrig/core/storage.h"
#include "torchrig/core/tensors.h"
#include "torchrig/core/text.h"

namespace torchrig::detail {

GradientShare::GradientShare(std::vector<at::Tensor> handles, const Share& weight)
    : handles_(std::move(handles)),
      blank_(without_memory(
          handles_[0].sizes(), handles_[0].strides(), weight.memory().options(),
          concat("The gradient of ", quote(weight.name()),
                 " is fully sharded, so it is not on this rank. A stock optimizer cannot step with "
                 "it directly: wrap that in a rig::Optimizer, and clip, step and clear through "
                 "the wrapper."))),
      numel_(weight.memory().numel()) {}

bool GradientShare::is_blank(const at::Tensor& gradient) const {
  return on_one_storage(gradient, blank_);
}

void GradientShare::notice_clearing() {
  if (is_open_ || std::ranges::any_of(handles_, [&](auto& h) { return is_blank(h.grad()); }))
    return;
  has_values_ = false;
  term_.reset();
}

void GradientShare::show_blank() {
  if (is_open_ || std::ranges::any_of(handles_, [](auto& h) { return h.grad().defined(); })) return;
  handles_[0].mutable_grad() = blank_;
}

void GradientShare::open() {
  notice_clearing();
  for (const at::Tensor& handle : handles_) {
    if (is_blank(handle.grad())) handle.mutable_grad().reset();
  }
  is_open_ = true;
}

void GradientShare::take_from(const at::Tensor& handle) {
  at::Tensor& gradient = handle.mutable_grad();
  if (!gradient.defined() || is_blank(gradient)) return;
  open();
  if (gradient.layout() != at::kStrided) gradient = gradient.to_dense();
  // The reduction works in place, and the program may have kept a gradient that it has set.
  const bool is_kept = gradient.use_count() > 1;
  at::Tensor term = flat_view(writable_gradient(handle));
  if (is_kept) term = term.clone();
  term_ = term_.defined() ? term_.add_(term) : term;
  gradient = blank_;
  is_open_ = false;
}

void GradientShare::close(bool backward_threw) {
  for (const at::Tensor& handle : handles_) take_from(handle);
  // autograd::grad() opens it and adds nothing. After an exception, the program has cleared it.
  if (std::exchange(is_open_, false) && !backward_threw && (has_values_ || has_term()))
    show_blank();
  notice_clearing();
}

at::Tensor GradientShare::release_term() {
  notice_clearing();
  return has_term() ? std::exchange(term_, {}) : at::zeros({blank_.numel()}, blank_.options());
}

GradientShare::Target GradientShare::target() {
  notice_clearing();
  if (!values_.defined()) values_ = at::empty({numel_}, blank_.options());
  show_blank();
  return {values_, !std::exchange(has_values_, true)};
}

void GradientShare::clear(bool set_to_none) {
  close(true);
  const bool keeps_zeros = !set_to_none && (has_values_ || has_term());
  term_.reset();
  if (keeps_zeros) {
    target().values.zero_();
    return;
  }
  for (const at::Tensor& handle : handles_) handle.mutable_grad().reset();
  has_values_ = false;
}

}  // namespace torchrig::detail
