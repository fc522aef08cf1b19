#include "torchrig/core/gradients.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include "torchrig/core/tensors.h"

namespace torchrig::detail {
namespace {

// A tensor has room for one hook, so ours holds a list, and whatever hook it displaced.
struct GradientHooks : torch::autograd::PostAccumulateGradHook {
  struct Entry {
    std::weak_ptr<void> owner;
    std::function<void(const at::Tensor&)> hook;
  };
  std::unique_ptr<PostAccumulateGradHook> foreign;
  std::vector<Entry> entries;

  void operator()(const at::Tensor& leaf) override {
    if (foreign) (*foreign)(leaf);
    for (const Entry& entry : entries) {
      if (const auto alive = entry.owner.lock()) entry.hook(leaf);
    }
  }
};

// A hook of before_gradient(). It neither reads nor changes the term that is on its way.
struct BeforeGradient : torch::autograd::FunctionPreHook {
  std::weak_ptr<void> owner;
  std::function<void()> hook;

  void call() const {
    if (const auto alive = owner.lock()) hook();
  }
  torch::autograd::variable_list operator()(const torch::autograd::variable_list& terms) override {
    call();
    return terms;
  }
};

using TermHook = std::unique_ptr<torch::autograd::FunctionPreHook>;

std::vector<TermHook>& term_hooks(const at::Tensor& leaf) {
  torch::autograd::impl::materialize_autograd_meta(leaf);
  return torch::autograd::impl::hooks(leaf);
}

const BeforeGradient* if_ours(const TermHook& hook) {
  return dynamic_cast<const BeforeGradient*>(hook.get());
}

}  // namespace

at::Tensor dense_gradient(const at::Tensor& parameter) {
  const at::Tensor& gradient = parameter.grad();
  const bool is_strided = parameter.layout() == at::kStrided;
  const auto fresh = [&] {
    return is_strided ? at::empty_like(parameter).detach()
                      : at::empty(parameter.sizes(), parameter.options().layout(at::kStrided));
  };
  if (!gradient.defined() || gradient.layout() != at::kStrided) return fresh().zero_();
  const bool fits = is_strided && parameter.is_non_overlapping_and_dense()
                        ? same_dense_layout(gradient, parameter)
                        : gradient.is_contiguous();
  // A gradient with a graph of its own may be saved in that graph, so it must not be overwritten.
  if (fits && !gradient.requires_grad() && !gradient.is_conj() && !gradient.is_neg())
    return gradient;
  return fresh().copy_(gradient.detach());
}

at::Tensor writable_gradient(const at::Tensor& parameter) {
  at::Tensor gradient = dense_gradient(parameter);
  return gradient.is_same(parameter.grad()) && gradient.storage().use_count() > 1 ? gradient.clone()
                                                                                  : gradient;
}

std::vector<at::Tensor> gradient_values(at::TensorList gradients) {
  std::vector<at::Tensor> values;
  for (const at::Tensor& gradient : gradients) {
    if (gradient.is_sparse() && !gradient.is_coalesced()) gradient.copy_(gradient.coalesce());
    const at::Tensor dense = gradient.is_sparse() ? gradient._values() : gradient;
    if (dense.numel() > 0) values.push_back(dense);
  }
  return values;
}

void scale_gradients(at::TensorList gradients, const at::Tensor& factor) {
  if (!factor.defined()) return;
  std::vector<at::Tensor> together;
  for (const at::Tensor& tensor : gradient_values(gradients)) {
    if (!factor.is_cpu() && tensor.device() == factor.device()) {
      together.push_back(tensor);
    } else {
      tensor.mul_(factor.to(tensor.device()));
    }
  }
  if (!together.empty()) at::_foreach_mul_(together, factor.reshape({}));
}

void before_gradient(const at::Tensor& leaf, const std::shared_ptr<void>& owner,
                     const std::function<void()>& hook) {
  std::vector<TermHook>& hooks = term_hooks(leaf);
  std::erase_if(hooks, [](const TermHook& h) { return if_ours(h) && if_ours(h)->owner.expired(); });
  for (const TermHook& other : hooks) {
    if (if_ours(other) != nullptr && if_ours(other)->owner.lock() == owner) return;
  }
  auto made = std::make_unique<BeforeGradient>();
  made->owner = owner;
  made->hook = hook;
  hooks.push_back(std::move(made));
}

void call_before_gradient(const at::Tensor& leaf) {
  for (const TermHook& hook : term_hooks(leaf)) {
    if (const BeforeGradient* ours = if_ours(hook)) ours->call();
  }
}

bool has_foreign_term_hook(const at::Tensor& leaf) {
  return std::ranges::any_of(term_hooks(leaf), [](const TermHook& h) { return !if_ours(h); });
}

void after_gradient(const at::Tensor& leaf, std::weak_ptr<void> owner,
                    std::function<void(const at::Tensor&)> hook) {
  torch::autograd::impl::materialize_autograd_meta(leaf);
  auto& slot = torch::autograd::impl::post_acc_grad_hooks(leaf);
  auto* hooks = dynamic_cast<GradientHooks*>(slot.get());
  if (hooks == nullptr) {
    auto made = std::make_unique<GradientHooks>();
    made->foreign = std::move(slot);
    hooks = made.get();
    slot = std::move(made);
  }
  std::erase_if(hooks->entries, [](const auto& entry) { return entry.owner.expired(); });
  hooks->entries.push_back({std::move(owner), std::move(hook)});
}

bool has_foreign_gradient_hook(const at::Tensor& leaf) {
  const auto& slot = torch::autograd::impl::post_acc_grad_hooks(leaf);
  const auto* hooks = dynamic_cast<const GradientHooks*>(slot.get());
  return hooks != nullptr ? hooks->foreign != nullptr : slot != nullptr;
}

void drop_gradient_hooks(const at::Tensor& leaf, const void* owner) {
  if (torch::autograd::impl::get_autograd_meta(leaf) == nullptr) return;
  const auto& slot = torch::autograd::impl::post_acc_grad_hooks(leaf);
  if (auto* hooks = dynamic_cast<GradientHooks*>(slot.get())) {
    std::erase_if(hooks->entries, [&](const auto& e) { return e.owner.lock().get() == owner; });
  }
}

void add_gradient(const at::Tensor& leaf, at::Tensor gradient) {
  call_before_gradient(leaf);
  at::Tensor& total = leaf.mutable_grad();
  if (!total.defined()) {
    total = std::move(gradient);
  } else {
    // Only a dense tensor can take both kinds of term.
    total = total.is_sparse() ? gradient.add(total) : total.add(gradient);
  }
}

void accumulate_gradient(const at::Tensor& leaf, at::Tensor gradient) {
  add_gradient(leaf, std::move(gradient));
  if (const auto& hooks = torch::autograd::impl::post_acc_grad_hooks(leaf)) (*hooks)(leaf);
}

}  // namespace torchrig::detail
