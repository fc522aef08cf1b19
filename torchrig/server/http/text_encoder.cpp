#include <charconv>
#include <numeric>

#include "torchrig/core/base64.h"
#include "torchrig/server/http/inference_bodies.h"
#include "torchrig/server/http/text_bodies.h"

namespace torchrig::detail {
namespace {

at::Tensor as_floats(const at::Tensor& tensor) {
  return tensor.to(at::kFloat).contiguous();
}

std::span<const float> row_of(const at::Tensor& floats, int64_t row) {
  return {floats.const_data_ptr<float>() + (row * floats.size(1)),
          static_cast<size_t>(floats.size(1))};
}

void append_embedding(std::span<const float> values, bool is_base64, std::string& text) {
  if (is_base64) {
    text += '"' + to_base64({reinterpret_cast<const char*>(values.data()), values.size_bytes()});
    text += '"';
    return;
  }
  std::array<char, 32> digits{'['};
  for (const float value : values) {
    text.append(digits.data(), std::to_chars(digits.begin() + 1, digits.end(), value).ptr);
    digits[0] = ',';
  }
  text += ']';
}

std::string embeddings_text(const TextBody& body, at::Tensor rows) {
  if (const int64_t kept = body.text.dimensions.value_or(rows.size(1)); kept < rows.size(1)) {
    rows = rows.slice(1, 0, kept).contiguous();
    if (body.text.model->is_normalized) rows = rows / rows.norm(2, 1, true).clamp_min(1e-12);
  }
  std::string text = "[";
  for (int64_t i = 0; i < rows.size(0); ++i) {
    text += R"({"object":"embedding","index":)" + std::to_string(i) + R"(,"embedding":)";
    append_embedding(row_of(rows, i), body.is_base64, text);
    text += "},";
  }
  text.back() = ']';
  return text;
}

at::Tensor scores_of(const TextModel& model, const at::Tensor& logits) {
  using enum TextModel::Activation;
  if (model.activation == None) return logits;
  return model.activation == Sigmoid ? logits.sigmoid() : logits.softmax(1);
}

// By the logits, since the scores of several may round to 1.
std::vector<size_t> best_first(std::span<const float> logits) {
  std::vector<size_t> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t i) { return logits[i]; });
  return order;
}

Json ranking_json(const TextBody& body, const at::Tensor& logits) {
  const at::Tensor scores = scores_of(*body.text.model, logits);
  Json results = Json::array();
  for (const size_t i : best_first(row_of(logits.view({1, -1}), 0))) {
    if (results.size() == body.top_n) break;
    results.push_back({{"index", i}, {"relevance_score", scores.const_data_ptr<float>()[i]}});
    if (body.returns_documents)
      results.back()["document"]["text"] = body.text.items[i].second.value_or("");
  }
  return results;
}

Json classes_json(const TextModel& model, const at::Tensor& logits) {
  const at::Tensor scores = scores_of(model, logits);
  Json all = Json::array();
  for (int64_t row = 0; row < logits.size(0); ++row) {
    Json labels = Json::array();
    for (const size_t i : best_first(row_of(logits, row)))
      labels.push_back({{"label", model.labels.at(i)}, {"score", row_of(scores, row)[i]}});
    all.push_back({{"index", row}, {"labels", std::move(labels)}});
  }
  return all;
}

}  // namespace

int64_t most_text_reply_bytes(const TextBody& body, const at::Tensor& outputs) {
  constexpr int64_t kEscaped = 6;
  int64_t for_row = 96 + (outputs.size(-1) * (body.is_base64 ? 6 : 16));
  for (size_t i = 0; body.text.model && i < body.text.model->labels.size(); ++i)
    for_row += 32 + (kEscaped * std::ssize(body.text.model->labels[i]));
  return 2048 + (outputs.size(0) * for_row) +
         (body.returns_documents ? kEscaped * static_cast<int64_t>(body.text.bytes) : 0);
}

HttpReply encode_text_reply(const TextBody& body, const at::Tensor& outputs) {
  const at::Tensor rows = as_floats(outputs);
  const TextModel& model = *body.text.model;
  const std::string tokens = std::to_string(body.text.tokens);
  std::string text = R"({"object":"list","model":)" + json_text(body.model);
  if (model.task == TextTask::Rerank) {
    text += R"(,"results":)" + json_text(ranking_json(body, rows));
  } else {
    text += R"(,"data":)";
    text += model.task == TextTask::Embed ? embeddings_text(body, rows)
                                          : json_text(classes_json(model, rows));
  }
  text += R"(,"usage":{"prompt_tokens":)" + tokens + R"(,"total_tokens":)" + tokens + "}}";
  return {200, std::move(text)};
}

Json models_json(const std::vector<Repository::Located>& versions) {
  std::map<std::string, int64_t> times;
  for (const auto& [record, files] : versions) {
    int64_t& time = times[record->name];
    if (files) time = std::max(time, files->stamp.modified_ns / 1'000'000'000);
  }
  Json all = Json::array();
  for (const auto& [name, time] : times)
    all.push_back({{"id", name}, {"object", "model"}, {"created", time}, {"owned_by", "torchrig"}});
  return all;
}

std::string openai_error_text(const HttpReply& reply) {
  const HttpReply::Fault fault = reply.fault.value_or(HttpReply::Fault());
  const char* const code = reply.status == 401   ? "invalid_api_key"
                           : reply.status == 429 ? "rate_limit_exceeded"
                                                 : fault.code;
  const char* const type = reply.status >= 500   ? "server_error"
                           : reply.status == 429 ? "rate_limit_error"
                                                 : "invalid_request_error";
  return json_text({{"error",
                     {{"message", fault.message},
                      {"type", type},
                      {"param", fault.key.empty() ? Json() : Json(fault.key)},
                      {"code", code == nullptr ? Json() : Json(code)}}}});
}

}  // namespace torchrig::detail
