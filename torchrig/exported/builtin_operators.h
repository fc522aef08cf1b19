#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

namespace torchrig::detail {

/// Our own version of an operator that only Python or torchvision registers, if we have one. They
/// are in the namespace `torchrig`, so that the original can still be registered, and from the
/// first call on.
std::optional<c10::OperatorHandle> builtin_operator(const c10::OperatorName& original);

/// Those of quantized_decomposed, and those of torchvision.
void define_quantized_operators(torch::Library& library);
void define_detection_operators(torch::Library& library);

}  // namespace torchrig::detail
