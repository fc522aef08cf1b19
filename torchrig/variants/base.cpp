#include "torchrig/variants/base.h"

#include <algorithm>
#include <ranges>

#include "torchrig/io/stored_tensor.h"
#include "torchrig/module/digest.h"

namespace torchrig::detail {

BaseWeight WeightPlace::in(const ModuleTree& tree) const {
  return {tree.slots.at(slot).tensor, quantized_along,
          scales >= 0 ? tree.slots.at(scales).tensor : at::Tensor()};
}

VariantBase::VariantBase(ModuleTree tree, StatedWeights stated)
    : tree_(std::move(tree)), stated_(std::move(stated)), places_(tree_.slots.size()) {
  for (const auto& node : tree_.nodes) classes_.push_back(node.module.type_name());
  for (size_t i = 0; i < tree_.slots.size(); ++i) {
    by_name_.emplace(tree_.slots[i].name, i);
    by_first_.emplace(tree_.slots[i].first, i);
    places_[i].slot = static_cast<int64_t>(i);
  }
  for (const auto& [name, depth] : stated_.quantized_along) {
    const size_t slot = by_name_.at(name);
    places_[slot].quantized_along = depth;
    if (tree_.slots[slot].tensor.scalar_type() == at::kChar)
      places_[slot].scales = static_cast<int64_t>(by_name_.at(name + kScalesSuffix));
  }
  for (StatedWeights::Method& method : stated_.methods) {
    std::vector<WeightUse>& uses = uses_.emplace_back(tree_.slots.size());
    for (const auto& [name, use] : std::exchange(method.uses, {})) {
      if (const auto slot = find(name)) uses[tree_.slots[*slot].first].add(use);
    }
  }
}

std::optional<size_t> VariantBase::find(const std::string& name) const {
  const auto found = by_name_.find(name);
  return found != by_name_.end() ? std::optional(found->second) : std::nullopt;
}

std::vector<size_t> VariantBase::tied_to(size_t slot) const {
  std::vector<size_t> others;
  const auto [first, last] = by_first_.equal_range(tree_.slots[slot].first);
  for (const auto& entry : std::ranges::subrange(first, last)) {
    if (entry.second != slot) others.push_back(entry.second);
  }
  return others;
}

bool VariantBase::is_of_embedding(size_t slot) const {
  return tree_.slots[slot].key == "weight" && class_of(slot).ends_with("Embedding");
}

BaseDigests::BaseDigests(const VariantBase& base, bool copies)
    : by_slot_(base.tree().slots.size()) {
  const auto& originals = base.stated().original_digests;
  for (size_t i = 0; i < by_slot_.size(); ++i) {
    const ModuleTree::Slot& slot = base.tree().slots[i];
    if (!counts_in_digest(slot) || slot.first != i) continue;
    const uint64_t own = digest_of(copies ? slot.tensor.detach().clone() : slot.tensor);
    const auto original = originals.find(own);
    by_slot_[i] = {original != originals.end() ? original->second : own, own};
  }
}

std::array<uint64_t, 2> BaseDigests::without(const std::vector<size_t>& replaced) const {
  std::vector<bool> is_replaced(by_slot_.size());
  for (const size_t slot : replaced) is_replaced[slot] = true;
  std::array<uint64_t, 2> sums{};
  for (size_t i = 0; i < by_slot_.size(); ++i) {
    if (!is_replaced[i]) sums = {sums[0] + by_slot_[i][0], sums[1] + by_slot_[i][1]};
  }
  return sums;
}

}  // namespace torchrig::detail
