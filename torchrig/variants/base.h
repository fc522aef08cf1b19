#pragma once

#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "torchrig/module/tree.h"
#include "torchrig/variants/changes.h"
#include "torchrig/variants/weight_uses.h"

namespace torchrig::detail {

/// What an exported program says of its weights, by their names. Other modules say nothing.
struct StatedWeights {
  struct Method {
    std::string name;
    std::vector<std::string> outputs = {};
    std::unordered_map<std::string, WeightUse> uses = {};
  };

  std::vector<Method> methods;
  std::unordered_map<std::string, int64_t> quantized_along;
  /// See Note [Digests].
  std::map<uint64_t, uint64_t> original_digests;
};

/// Where a BaseWeight is among the slots of a module, which are the same in each process.
struct WeightPlace {
  BaseWeight in(const ModuleTree& tree) const;

  int64_t slot = 0;
  int64_t quantized_along = -1;
  int64_t scales = -1;
};

/// All that is known of a module as the base of variants, but for its values. It never changes.
class VariantBase {
 public:
  VariantBase(ModuleTree tree, StatedWeights stated);

  const ModuleTree& tree() const { return tree_; }
  const StatedWeights& stated() const { return stated_; }
  std::optional<size_t> find(const std::string& name) const;
  /// That of the first slot of its tie.
  WeightPlace place_of(size_t slot) const { return places_[tree_.slots[slot].first]; }
  /// The other slots with the same elements.
  std::vector<size_t> tied_to(size_t slot) const;
  /// The class of the module that has the slot.
  const std::string& class_of(size_t slot) const { return classes_[tree_.slots[slot].node]; }
  bool is_of_embedding(size_t slot) const;
  /// By method, under any name of the tensor.
  const WeightUse& use_of(size_t method, size_t slot) const {
    return uses_[method][tree_.slots[slot].first];
  }

 private:
  ModuleTree tree_;
  StatedWeights stated_;
  std::unordered_map<std::string, size_t> by_name_;
  std::unordered_multimap<size_t, size_t> by_first_;
  std::vector<std::string> classes_;
  std::vector<WeightPlace> places_;
  std::vector<std::vector<WeightUse>> uses_;
};

/// The digest of each of a base's parameters, at one moment. See Note [Digests].
class BaseDigests {
 public:
  /// With `copies`, each tensor is read through an operator, as one must be that is still arriving.
  BaseDigests(const VariantBase& base, bool copies);

  /// Of all parameters but those in these slots: as they were before quantizing, and as they are.
  std::array<uint64_t, 2> without(const std::vector<size_t>& replaced) const;

 private:
  std::vector<std::array<uint64_t, 2>> by_slot_;
};

}  // namespace torchrig::detail
