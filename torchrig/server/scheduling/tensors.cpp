#include "torchrig/server/scheduling/tensors.h"

#include <ATen/ATen.h>

#include "torchrig/core/tensors.h"
#include "torchrig/core/values.h"
#include "torchrig/server/scheduling/status.h"

namespace torchrig::detail {
namespace {

constexpr auto kDatatypes =
    std::to_array<std::pair<std::string_view, at::ScalarType>>({{"BOOL", at::kBool},
                                                                {"UINT8", at::kByte},
                                                                {"UINT16", at::kUInt16},
                                                                {"UINT32", at::kUInt32},
                                                                {"UINT64", at::kUInt64},
                                                                {"INT8", at::kChar},
                                                                {"INT16", at::kShort},
                                                                {"INT32", at::kInt},
                                                                {"INT64", at::kLong},
                                                                {"FP16", at::kHalf},
                                                                {"BF16", at::kBFloat16},
                                                                {"FP32", at::kFloat},
                                                                {"FP64", at::kDouble}});

void add_outputs(const c10::IValue& value, const std::string& name, TensorsByName& all) {
  const std::string own = name.empty() ? "output" : name;
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    all.emplace_back(own, plain_cpu(tensor.layout() == at::kStrided ? tensor : tensor.to_dense()));
  } else if (value.isInt() || value.isDouble() || value.isBool()) {
    all.emplace_back(own, at::full({1}, value.toScalar(), value.toScalar().type()));
  } else if (value.isGenericDict()) {
    for (const auto& entry : value.toGenericDict())
      add_outputs(entry.value(), concat(name, name.empty() ? "" : ".", entry.key()), all);
  } else if (value.isTuple() || value.isList()) {
    size_t i = 0;
    for (const c10::IValue& item : items_of(value, ""))
      add_outputs(item, concat(own, '.', i++), all);
  }
}

}  // namespace

std::string_view datatype_name(at::ScalarType dtype) {
  for (const auto& [name, type] : kDatatypes) {
    if (type == dtype) return name;
  }
  return {};
}

at::ScalarType dtype_named(std::string_view datatype) {
  for (const auto& [name, type] : kDatatypes) {
    if (name == datatype) return type;
  }
  std::vector<std::string> names;
  names.reserve(kDatatypes.size());
  for (const auto& entry : kDatatypes) names.emplace_back(entry.first);
  bad_request("The datatype ", quote(datatype), " is not one of ", comma_list(names), '.');
}

std::string describe_served(at::ScalarType dtype, at::IntArrayRef shape) {
  return concat(datatype_name(dtype).empty() ? dtype_name(dtype) : datatype_name(dtype), ' ',
                shape);
}

const at::Tensor* find_tensor(const TensorsByName& tensors, std::string_view name) {
  const auto found = std::ranges::find(tensors, name, &TensorsByName::value_type::first);
  return found != tensors.end() ? &found->second : nullptr;
}

int64_t count_bytes(const TensorsByName& tensors) {
  int64_t bytes = 0;
  for (const auto& entry : tensors) bytes += static_cast<int64_t>(entry.second.nbytes());
  return bytes;
}

TensorsByName outputs_in(const c10::IValue& result) {
  TensorsByName all;
  add_outputs(result, "", all);
  return all;
}

int64_t rows_of(const TensorsByName& inputs) {
  const auto rows = [](const auto& input) {
    return input.second.dim() > 0 ? input.second.size(0) : 0;
  };
  return !inputs.empty() && std::ranges::count(inputs, rows(inputs[0]), rows) == std::ssize(inputs)
             ? rows(inputs[0])
             : 0;
}

bool can_join(const TensorsByName& a, const TensorsByName& b) {
  return rows_of(a) > 0 && rows_of(b) > 0 && a.size() == b.size() &&
         std::ranges::all_of(a, [&](const auto& input) {
           const at::Tensor* other = find_tensor(b, input.first);
           return other != nullptr && other->dtype() == input.second.dtype() &&
                  other->sizes().slice(1) == input.second.sizes().slice(1);
         });
}

}  // namespace torchrig::detail
