#include "torchrig/optim/stepped_parameters.h"

#include <unordered_set>

#include "torchrig/module/overlap.h"

namespace torchrig::detail {

SteppedParameters::Identity SteppedParameters::identity_of(const at::Tensor& parameter) {
  return {parameter.unsafeGetTensorImpl(), address_of(parameter)};
}

bool SteppedParameters::refresh() {
  if (std::ranges::equal(all(), known_, {}, identity_of)) return false;
  std::unordered_set<const void*> seen;
  for (auto& group : optimizer_.param_groups()) {
    std::erase_if(group.params(), [&](const at::Tensor& p) {
      return !seen.insert(p.unsafeGetTensorImpl()).second;
    });
  }
  std::vector<at::Tensor> list;
  std::ranges::copy(all(), std::back_inserter(list));
  const std::vector<size_t> first = first_of_same(list);
  aliases_.clear();
  for (size_t i = 0; i < list.size(); ++i) {
    if (first[i] != i) aliases_.emplace_back(list[i], list[first[i]]);
  }
  known_.clear();
  std::ranges::transform(list, std::back_inserter(known_), identity_of);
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
