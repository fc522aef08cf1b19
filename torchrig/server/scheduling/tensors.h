#pragma once

#include <string>
#include <vector>

#include <ATen/core/ivalue.h>

// The tensors of requests and answers.
namespace torchrig::detail {

using Tensors = std::vector<at::Tensor>;
using TensorsByName = std::vector<std::pair<std::string, at::Tensor>>;

/// Such as "FP32". Empty for a dtype that cannot be served.
std::string_view datatype_name(at::ScalarType dtype);
/// Throws a StatusError that lists the names.
at::ScalarType dtype_named(std::string_view datatype);
/// Such as "FP32 [-1, 4]".
std::string describe_served(at::ScalarType dtype, at::IntArrayRef shape);

/// Null if there is none.
const at::Tensor* find_tensor(const TensorsByName& tensors, std::string_view name);
int64_t count_bytes(const TensorsByName& tensors);

/// The tensors and numbers in a result, on the CPU: "output", "output.0", or a dict's keys.
TensorsByName outputs_in(const c10::IValue& result);

/// The first size that all of a request's inputs have, or 0 if they have none in common.
int64_t rows_of(const TensorsByName& inputs);
/// Whether two requests differ in nothing but their rows.
bool can_join(const TensorsByName& a, const TensorsByName& b);

}  // namespace torchrig::detail
