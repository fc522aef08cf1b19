#include "torchrig/server/protocol.h"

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

}  // namespace torchrig::detail
