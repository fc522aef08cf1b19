#include "torchrig/module/names.h"

#include "torchrig/core/text.h"
#include "torchrig/module/tree.h"

namespace torchrig {

FullNames::FullNames(const ModuleView& root, const std::string& root_name) {
  detail::ModuleTree tree(root);
  by_object_.reserve(tree.nodes.size() + tree.slots.size());
  module_by_name_.reserve(2 * tree.nodes.size());
  parameter_by_name_.reserve(2 * tree.slots.size());
  for (auto& node : tree.nodes) {
    std::string path =
        modules_.empty() ? root_name : modules_[node.parent].full_name + "->" + node.key;
    by_object_.emplace(node.module.identity(), modules_.size());
    module_by_name_.emplace(path, modules_.size());
    module_by_name_.insert_or_assign(node.name, modules_.size());
    modules_.push_back({node.module, std::move(path), std::move(node.name)});
  }
  std::vector<size_t> counts(modules_.size());
  for (auto& slot : tree.slots) {
    if (!slot.is_parameter) continue;
    std::string path = modules_[slot.node].full_name + "->p" + std::to_string(counts[slot.node]++);
    by_object_.emplace(slot.tensor.unsafeGetTensorImpl(), parameters_.size());
    parameter_by_name_.emplace(path, parameters_.size());
    parameter_by_name_.emplace(slot.name, parameters_.size());
    parameters_.push_back({slot.tensor, std::move(path), std::move(slot.name)});
  }
}

const FullNames::Module& FullNames::module(const std::string& name) const {
  const auto found = module_by_name_.find(name);
  if (found == module_by_name_.end()) {
    detail::fail("No module is named ", detail::quote(name), ". modules() lists the names.");
  }
  return modules_[found->second];
}

const FullNames::Parameter& FullNames::parameter(const std::string& name) const {
  const auto found = parameter_by_name_.find(name);
  if (found == parameter_by_name_.end()) {
    detail::fail("No parameter is named ", detail::quote(name), ". parameters() lists the names.");
  }
  return parameters_[found->second];
}

const FullNames::Module& FullNames::of(const ModuleView& module) const {
  const auto found = by_object_.find(module.identity());
  if (found == by_object_.end()) {
    detail::fail("This ", module.type_name(), " is not a part of ",
                 detail::quote(modules_.front().full_name), ". Take the names from its root.");
  }
  return modules_[found->second];
}

const FullNames::Parameter& FullNames::of(const at::Tensor& parameter) const {
  const auto found = by_object_.find(parameter.unsafeGetTensorImpl());
  if (found == by_object_.end()) {
    detail::fail("This tensor is not a registered parameter of ",
                 detail::quote(modules_.front().full_name), '.');
  }
  return parameters_[found->second];
}

FullNames full_names(const ModuleView& root, const std::string& root_name) {
  return {root, root_name};
}

}  // namespace torchrig
