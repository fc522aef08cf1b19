#include "torchrig/optim/stepped_parameters.h"

#include <unordered_set>

#include "torchrig/core/gradients.h"

namespace torchrig::detail {

SteppedParameters::Identity SteppedParameters::identity_of(const at::Tensor& parameter) {
  return {parameter.unsafeGetTensorImpl(), address_of(parameter)};
}

void SteppedParameters::refresh(const std::function<void(std::vector<at::Tensor>)>& claim) {
  if (std::ranges::equal(all(), known_, {}, identity_of)) return;
  std::unordered_set<const void*> seen;
  for (auto& group : optimizer_.param_groups()) {
    std::erase_if(group.params(), [&](const at::Tensor& p) {
      return !seen.insert(p.unsafeGetTensorImpl()).second;
    });
  }
  std::vector<at::Tensor> list;
  std::ranges::copy(all(), std::back_inserter(list));
  claim(list);
  const std::vector<size_t> first = first_of_same(list);
  aliases_.clear();
  for (size_t i = 0; i < list.size(); ++i) {
    if (first[i] != i) aliases_.emplace_back(list[i], list[first[i]]);
  }
  known_.clear();
  std::ranges::transform(list, std::back_inserter(known_), identity_of);
}

void SteppedParameters::merge_aliases() const {
  for (const auto& [alias, owner] : aliases_) {
    const at::Tensor gradient = std::exchange(alias.mutable_grad(), {});
    if (gradient.defined()) add_gradient(owner, gradient);
  }
}

}  // namespace torchrig::detail
