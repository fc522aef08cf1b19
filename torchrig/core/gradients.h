#pragma once

#include <functional>
#include <memory>
#include <vector>

#include <ATen/core/Tensor.h>

// The gradients of leaves, and hooks on them. Hooks run on whichever thread runs backward, and are
// added and removed only while none does.
namespace torchrig::detail {

/// The parameter's dense gradient, in the parameter's own layout, or zeros in that layout.
at::Tensor dense_gradient(const at::Tensor& parameter);

/// The same, in memory that is its alone. Autograd can give two parameters one gradient.
at::Tensor writable_gradient(const at::Tensor& parameter);

/// The dense values of gradients, for changing in place. Sparse ones are coalesced first.
std::vector<at::Tensor> gradient_values(at::TensorList gradients);

/// An undefined factor changes nothing.
void scale_gradients(at::TensorList gradients, const at::Tensor& factor);

/// Calls `hook` whenever backward may be about to add to the gradient of `leaf`, as long as `owner`
/// lives. An owner that has a hook there keeps that one.
void before_gradient(const at::Tensor& leaf, const std::shared_ptr<void>& owner,
                     const std::function<void()>& hook);

/// Calls those hooks, for code that adds to a gradient itself, or changes its layout.
void call_before_gradient(const at::Tensor& leaf);

/// Whether `leaf` has a hook for incoming terms that is not from before_gradient().
bool has_foreign_term_hook(const at::Tensor& leaf);

/// Calls `hook` whenever backward has added to the gradient of `leaf`, as long as `owner` lives.
void after_gradient(const at::Tensor& leaf, std::weak_ptr<void> owner,
                    std::function<void(const at::Tensor&)> hook);

/// Whether `leaf` has such a hook that is not from after_gradient().
bool has_foreign_gradient_hook(const at::Tensor& leaf);

/// Removes the hooks of after_gradient() that `owner` has on `leaf`.
void drop_gradient_hooks(const at::Tensor& leaf, const void* owner);

/// Adds `gradient` to that of `leaf`, which takes it over.
void add_gradient(const at::Tensor& leaf, at::Tensor gradient);

/// The same, and then calls the hooks of `leaf`, as backward does.
void accumulate_gradient(const at::Tensor& leaf, at::Tensor gradient);

}  // namespace torchrig::detail
