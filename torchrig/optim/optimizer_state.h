#pragma once

#include <functional>

#include <torch/optim/optimizer.h>

#include "torchrig/core/values.h"

// A stock optimizer's state, to and from the layout of Python's optimizer.state_dict().
// LBFGS and users' own classes go through their save() and load() instead, as bytes.
namespace torchrig::detail {

/// Is given a parameter and a tensor of its state, and returns the tensor to use.
using StateMap = std::function<at::Tensor(const at::Tensor& parameter, const at::Tensor& state)>;

Dict export_optimizer(torch::optim::Optimizer& optimizer, const StateMap& map);

/// A saved tensor of that parameter's state, as a dense one. Throws if its shape is another.
at::Tensor saved_for(const at::Tensor& parameter, const at::Tensor& saved, const char* name);
at::Tensor copy_laid_out_like(const at::Tensor& parameter, const at::Tensor& saved,
                              at::ScalarType dtype);

/// `map` is given the saved tensors, and must copy them. If this throws about the contents of
/// `state`, the optimizer is unchanged.
void import_optimizer(torch::optim::Optimizer& optimizer, const c10::IValue& state,
                      const StateMap& map);

/// Call before import_optimizer(), since it may take the state away. Returns what takes
/// both back. No tensor of a stock optimizer's is copied.
std::function<void()> set_stock_state_aside(torch::optim::Optimizer& optimizer);

/// Replaces each tensor of one parameter's state, in a stock optimizer other than LBFGS.
void change_state_tensors(torch::optim::Optimizer& optimizer, const at::Tensor& parameter,
                          const std::function<at::Tensor(const at::Tensor&)>& change);

/// Such as "AdamW".
std::string class_of(const torch::optim::Optimizer& optimizer);

/// Whether it is a stock optimizer that evaluates a closure just once: any but LBFGS.
bool is_first_order(const torch::optim::Optimizer& optimizer);

/// The class's name, and each group's size and options.
std::string describe_optimizer(torch::optim::Optimizer& optimizer);

}  // namespace torchrig::detail
