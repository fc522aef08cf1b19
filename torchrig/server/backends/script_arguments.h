#pragma once

#include "torchrig/server/backends/backend.h"

// The arguments of a TorchScript method, without `self`, from a request's flat inputs.
namespace torchrig::detail {

/// Its problem names an argument that no request could give.
MethodFacts facts_of_script(const c10::FunctionSchema& schema);

/// The keys of a method's only dict may come without its name, as in Triton. Throws a StatusError
/// unless each input has a place, and each argument a value or a default.
std::vector<c10::IValue> script_arguments(const c10::FunctionSchema& schema,
                                          const TensorsByName& inputs, at::Device device);

}  // namespace torchrig::detail
