#pragma once

// The bodies under /v1: OpenAI's embeddings and models, reranking as Cohere has it, and classes.

#include "torchrig/server/http/report.h"
#include "torchrig/server/scheduling/text_model.h"

namespace torchrig::detail {

struct TextBody {
  std::string model;
  TextRequest text;
  bool is_base64 = false;
  size_t top_n = SIZE_MAX;
  bool returns_documents = false;
};

/// Throws a StatusError for any fault, and has then set the model if that was known.
void decode_text_request(TextTask task, std::string_view json, TextBody& body);

/// `outputs` has a row for each text.
int64_t most_text_reply_bytes(const TextBody& body, const at::Tensor& outputs);
HttpReply encode_text_reply(const TextBody& body, const at::Tensor& outputs);

/// One entry for each name among these.
Json models_json(const std::vector<Repository::Located>& versions);

}  // namespace torchrig::detail
