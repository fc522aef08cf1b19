#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "torchrig/module/module_view.h"

#pragma GCC visibility push(default)
namespace torchrig {

/// The names of all that is in a module, as it was when they were taken. What is registered twice
/// has two entries, and look-up by object gives the first. A look-up that fails throws.
class FullNames {
 public:
  struct Module {
    ModuleView module;
    std::string full_name;    ///< "root->layer1->conv"
    std::string dotted_name;  ///< "layer1.conv"
  };
  struct Parameter {
    at::Tensor tensor;
    std::string full_name;    ///< "root->layer1->conv->p0"
    std::string dotted_name;  ///< "layer1.conv.weight"
  };

  FullNames(const ModuleView& root, const std::string& root_name);

  /// Depth first, starting with the root.
  const std::vector<Module>& modules() const { return modules_; }
  const std::vector<Parameter>& parameters() const { return parameters_; }

  /// By full or dotted name.
  const Module& module(const std::string& name) const;
  const Parameter& parameter(const std::string& name) const;

  /// By object.
  const Module& of(const ModuleView& module) const;
  const Parameter& of(const at::Tensor& parameter) const;

 private:
  std::vector<Module> modules_;
  std::vector<Parameter> parameters_;
  std::unordered_map<std::string, size_t> module_by_name_;
  std::unordered_map<std::string, size_t> parameter_by_name_;
  std::unordered_map<const void*, size_t> by_object_;
};

FullNames full_names(const ModuleView& root, const std::string& root_name = "root");

}  // namespace torchrig
#pragma GCC visibility pop
