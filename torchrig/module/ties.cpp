#include "torchrig/module/ties.h"

#include <unordered_map>

#include <torch/nn/modules/container/parameterdict.h>
#include <torch/nn/modules/container/parameterlist.h>

#include "torchrig/core/frozen.h"
#include "torchrig/core/gradients.h"
#include "torchrig/core/tensors.h"
#include "torchrig/core/text.h"
#include "torchrig/module/stock_layers.h"
#include "torchrig/module/tree.h"

namespace torchrig {
namespace {

// Reaches a module's protected table of parameters. Never instantiated.
struct ParameterRegistry : torch::nn::Module {
  static auto& of(torch::nn::Module& module) { return module.*&ParameterRegistry::parameters_; }
};

const std::shared_ptr<bool>& tie_hook_owner() {
  static const auto owner = std::make_shared<bool>();
  return owner;
}

// Has `alias` share the memory of `source`, and hand its gradient over for as long as it does.
void follow(const at::Tensor& alias, const at::Tensor& source) {
  detail::require_unfrozen(alias);
  detail::replace_data(alias, source.detach());
  alias.set_requires_grad(source.requires_grad());
  alias.mutable_grad().reset();
  detail::drop_gradient_hooks(alias, tie_hook_owner().get());
  const c10::weak_intrusive_ptr weak(source.getIntrusivePtr());
  detail::after_gradient(alias, tie_hook_owner(), [weak](const at::Tensor& leaf) {
    const auto impl = weak.lock();
    if (!impl || !leaf.grad().defined()) return;
    const at::Tensor target(impl);
    if (!detail::same_elements(leaf, target)) return;
    at::Tensor gradient = std::exchange(leaf.mutable_grad(), {});
    if (target.requires_grad()) detail::accumulate_gradient(target, std::move(gradient));
  });
}

// Makes ties by name in one module, and keeps its own view of them current, so that ties can chain.
class TieMaker {
 public:
  explicit TieMaker(const ModuleView& module) : tree_(module) {
    for (auto& slot : tree_.slots) {
      by_name_.emplace(slot.name, &slot);
      by_first_[slot.first].push_back(&slot);
    }
  }

  // Ties `name`, and all that is tied to it already, to `source`.
  void tie(const std::string& name, const std::string& source_name) {
    const Slot& target = find(name);
    const Slot& source = find(source_name);
    if (target.tensor.sizes() != source.tensor.sizes()) {
      detail::fail("Cannot tie ", detail::quote(name), " of shape ", target.tensor.sizes(), " to ",
                   detail::quote(source_name), " of shape ", source.tensor.sizes(),
                   ". The shapes must be equal.");
    }
    if (target.is_parameter != source.is_parameter) {
      detail::fail("Cannot tie ", detail::quote(name), " to ", detail::quote(source_name),
                   ": one is a parameter and the other a buffer.");
    }
    // An earlier tie may have made the source a follower. Now all of both sets follow it.
    const at::Tensor tensor = source.tensor;
    detail::drop_gradient_hooks(tensor, tie_hook_owner().get());
    for (Slot* slot : by_first_[source.first]) bind(*slot, tensor);
    for (Slot* slot : by_first_[target.first]) bind(*slot, tensor);
  }

  bool together(const std::string& a, const std::string& b) const {
    return detail::same_elements(find(a).tensor, find(b).tensor);
  }

 private:
  using Slot = detail::ModuleTree::Slot;

  const Slot& find(const std::string& name) const {
    const auto found = by_name_.find(name);
    if (found == by_name_.end()) {
      detail::fail("The module has no parameter or buffer ", detail::quote(name),
                   ". summary() lists those that it has.");
    }
    return *found->second;
  }

  void bind(Slot& slot, const at::Tensor& source) const {
    const ModuleView& owner = tree_.nodes[slot.node].module;
    at::Tensor* member = slot.is_parameter ? detail::stock_member(owner, slot.key) : nullptr;
    if (const auto* script = owner.script()) {
      // A scripted RNN also lists its weights in an attribute.
      if (!slot.tensor.is_same(source)) follow(slot.tensor, source);
      script->_ivalue()->setAttr(slot.key, source);
    } else if (member != nullptr || owner.native()->as<torch::nn::ParameterList>() != nullptr ||
               owner.native()->as<torch::nn::ParameterDict>() != nullptr) {
      if (member != nullptr) *member = source;
      ParameterRegistry::of(*owner.native())[slot.key] = source;
    } else {
      if (!slot.tensor.is_same(source)) follow(slot.tensor, source);
      return;
    }
    slot.tensor = source;
  }

  detail::ModuleTree tree_;
  std::unordered_map<std::string, Slot*> by_name_;
  std::unordered_map<size_t, std::vector<Slot*>> by_first_;
};

}  // namespace

void tie(const ModuleView& module, const std::string& name, const std::string& source) {
  TieMaker(module).tie(name, source);
}

Ties find_ties(const ModuleView& module) {
  const detail::ModuleTree tree(module);
  Ties ties;
  for (const auto& slots : tree.ties()) {
    auto& names = ties.emplace_back();
    for (const auto* slot : slots) names.push_back(slot->name);
  }
  return ties;
}

void retie(const ModuleView& module, const Ties& ties) {
  TieMaker maker(module);
  for (const auto& names : ties) {
    for (const std::string& name : names) {
      if (!maker.together(name, names.front())) maker.tie(name, names.front());
    }
  }
}

std::vector<std::string> find_orphans(const ModuleView& module) {
  const detail::ModuleTree tree(module);
  std::vector<std::string> names;
  for (const auto& slot : tree.slots) {
    if (detail::is_orphan(tree, slot)) names.push_back(slot.name);
  }
  return names;
}

}  // namespace torchrig
