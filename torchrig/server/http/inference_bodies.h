#pragma once

#include "torchrig/io/json.h"
#include "torchrig/server/http/connections.h"
#include "torchrig/server/scheduling/request.h"
#include "torchrig/server/scheduling/text_model.h"

// The bodies of the Open Inference Protocol, version 2, with Triton's binary tensors.
namespace torchrig::detail {

constexpr size_t kMaxServedDimensions = 16;

/// What a request says of its answer.
struct AnswerForm {
  struct Output {
    std::string name;
    bool is_binary;
  };

  std::optional<std::string> id;
  /// Empty for all, which are then binary if `all_binary`.
  std::vector<Output> outputs;
  bool all_binary = false;
};

struct InferBody {
  /// It has its inputs, its step and its priority.
  Request request;
  AnswerForm form;
  /// The longest wait in the queue, or 0.
  int64_t timeout_us = 0;
  /// Not null if it has texts in place of inputs.
  std::shared_ptr<TextRequest> text = {};
};

/// `json_bytes` is the text of Inference-Header-Content-Length. Throws a StatusError for any fault,
/// and makes no tensor larger than the body could fill.
InferBody decode_request(const std::string& body, const std::string& json_bytes);

/// The most that encode_reply() can make. Throws a StatusError where that would.
int64_t most_reply_bytes(const AnswerForm& form, const TensorsByName& outputs);
HttpReply encode_reply(const AnswerForm& form, const std::string& model, const std::string& version,
                       const TensorsByName& outputs);

/// Bytes that are not UTF-8 become U+FFFD.
std::string json_text(const Json& json);

}  // namespace torchrig::detail
