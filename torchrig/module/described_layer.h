#pragma once

#include <set>
#include <string>
#include <utility>

#include <torch/nn/module.h>

#pragma GCC visibility push(default)
namespace torchrig::detail {

/// A module that stands for one of Python's. It says what the class of a stock layer would tell,
/// and what torch::nn::Module has no word for.
class DescribedLayer : public torch::nn::Module {
 public:
  explicit DescribedLayer(std::string class_name) : Module(std::move(class_name)) {}

  /// By the order of registration, without the copies that named_parameters() makes.
  const at::Tensor& parameter_at(size_t index) const { return parameters_[index].value(); }

  template <typename Predicate>
  void remove_parameters(const Predicate& is_removed) {
    for (const std::string& key : parameters_.keys()) {
      if (is_removed(parameters_[key])) parameters_.erase(key);
    }
  }

  void train(bool on = true) override { Module::train(on && !stays_in_eval); }

  bool stays_in_eval = false;
  bool is_batch_norm = false;
  bool has_sparse_gradient = false;
  /// The buffers that are no part of the state dict.
  std::set<std::string> non_persistent;
};

}  // namespace torchrig::detail
#pragma GCC visibility pop
