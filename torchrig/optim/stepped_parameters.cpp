#include "torchrig/optim/stepped_parameters.h"

#include <unordered_set>

#include "torchrig/module/overlap.h"

namespace torchrig::detail {

std::vector<at::Tensor> SteppedParameters::all() const {
  std::vector<at::Tensor> list;
  for (const auto& group : optimizer_.param_groups())
    list.insert(list.end(), group.params().begin(), group.params().end());
  return list;
}

SteppedParameters::Identities SteppedParameters::identities() const {
  Identities list;
  for (const at::Tensor& p : all()) list.emplace_back(p.unsafeGetTensorImpl(), address_of(p));
  return list;
}

bool SteppedParameters::refresh() {
  if (identities() == known_) return false;
  std::unordered_set<const void*> seen;
  for (auto& group : optimizer_.param_groups()) {
    std::erase_if(group.params(), [&](const at::Tensor& p) {
      return !seen.insert(p.unsafeGetTensorImpl()).second;
    });
  }
  const std::vector<at::Tensor> list = all();
  const std::vector<size_t> first = first_of_same(list);
  aliases_.clear();
  for (size_t i = 0; i < list.size(); ++i) {
    if (first[i] != i) aliases_.emplace_back(list[i], list[first[i]]);
  }
  known_ = identities();
  return true;
}

void SteppedParameters::merge_aliases() const {
  for (const auto& [alias, owner] : aliases_) {
    const at::Tensor gradient = std::exchange(alias.mutable_grad(), {});
    if (gradient.defined()) add_gradient(owner, gradient);
  }
}

std::vector<at::Tensor> SteppedParameters::gradients() const {
  std::vector<at::Tensor> list;
  for (const at::Tensor& p : all()) {
    if (p.grad().defined()) list.push_back(p.grad());
  }
  // Autograd can give two parameters one gradient, which must not be scaled twice.
  for (const auto& set : overlap_sets(list)) {
    for (size_t i = 1; i < set.size(); ++i) replace_data(list[set[i]], list[set[i]].clone());
  }
  return list;
}

}  // namespace torchrig::detail
