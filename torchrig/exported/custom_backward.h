#pragma once

#include <functional>
#include <span>

#include <ATen/core/ivalue.h>

namespace torchrig::detail {

/// Takes the gradients of the results and then the saved values. Gives one for each input, or None.
using BackwardFunction = std::function<std::vector<c10::IValue>(std::vector<c10::IValue>)>;

/// Gives `results` again, as if a torch::autograd::Function with this backward had made them from
/// `inputs`.
std::vector<at::Tensor> with_backward(const std::vector<at::Tensor>& results,
                                      const std::vector<at::Tensor>& inputs,
                                      std::span<const c10::IValue> saved,
                                      BackwardFunction backward);

/// The same, with a backward that throws Error.
std::vector<at::Tensor> with_refused_backward(const std::vector<at::Tensor>& results,
                                              const std::vector<at::Tensor>& inputs,
                                              const std::string& message);

}  // namespace torchrig::detail
