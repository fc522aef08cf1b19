#pragma once

#include <optional>

#include "torchrig/io/json.h"
#include "torchrig/server/http.h"
#include "torchrig/server/server.h"

// The bodies of the Open Inference Protocol, version 2, with Triton's binary tensors.
namespace torchrig::detail {

using TensorsByName = std::vector<std::pair<std::string, at::Tensor>>;

constexpr size_t kMaxServedDimensions = 16;

/// Such as "FP32". Empty for a dtype that the protocol lacks.
std::string_view datatype_name(at::ScalarType dtype);
/// Throws a StatusError that lists the names.
at::ScalarType dtype_named(std::string_view datatype);

struct InferRequest {
  struct Output {
    std::string name;
    bool is_binary;
  };

  std::optional<std::string> id;
  TensorsByName inputs;
  /// Empty for all, which are then binary if `all_binary`.
  std::vector<Output> outputs;
  bool all_binary = false;
  /// 0 for none.
  int64_t timeout_us = 0;
  bool is_in_sequence = false;
};

/// `json_bytes` is the text of Inference-Header-Content-Length. Throws a StatusError for any fault,
/// and makes no tensor larger than the body could fill.
InferRequest decode_request(const std::string& body, const std::string& json_bytes);

HttpReply encode_reply(const InferRequest& request, const std::string& model,
                       const std::string& version, const TensorsByName& outputs);

/// Bytes that are not UTF-8 become U+FFFD.
std::string json_text(const Json& json);

}  // namespace torchrig::detail
