#include <numeric>

#include <ATen/ATen.h>

#include "torchrig/server/http/inference_bodies.h"
#include "torchrig/server/http/report.h"
#include "torchrig/server/http/routes.h"
#include "torchrig/server/scheduling/text_model.h"

namespace torchrig::detail {
namespace {

std::string shell_word(const std::string& text) {
  std::string word = "'";
  for (const char c : text) word += c == '\'' ? "'\\''" : std::string(1, c);
  return word + '\'';
}

std::string curl_line(const std::string& url, const Json& body, bool has_token) {
  return concat("curl ", url, has_token ? R"( -H "Authorization: Bearer $TORCHRIG_TOKEN")" : "",
                " -d ", shell_word(body.dump(-1, ' ', true, Json::error_handler_t::replace)));
}

}  // namespace

std::string curl_command(const std::string& url, const std::string& name, const ServedModel& model,
                         const ServedMethod& method, bool has_token) {
  constexpr int64_t kMostValues = 256;
  const Binding& binding = method.binding;
  if (model.text && model.text->task != TextTask::Generate && method.name == model.main_method) {
    if (model.text->task == TextTask::Rerank)
      return curl_line(url + "/v1/rerank",
                       {{"model", name}, {"query", "Hello"}, {"documents", {"Hi"}}}, has_token);
    return curl_line(
        url + (model.text->task == TextTask::Embed ? "/v1/embeddings" : "/v1/classify"),
        {{"model", name}, {"input", "Hello"}}, has_token);
  }

  // A free size may have a least value, or have to be even.
  for (int64_t free = 1; free <= 16 && binding.has_types() && method.problem.empty(); ++free) {
    Request request{.model = name};
    Json body{{"inputs", Json::array()}};
    double values = 0;
    for (auto [own, dtype, shape] : binding.client_inputs()) {
      std::ranges::replace(shape, -1, free);
      values += std::accumulate(shape.begin(), shape.end(), 1.0, std::multiplies());
      if (values > kMostValues) return {};
      body["inputs"].push_back({{"name", own},
                                {"datatype", datatype_name(dtype)},
                                {"shape", shape},
                                {"data", std::vector(c10::multiply_integers(shape), 1)}});
      request.inputs.emplace_back(own, at::ones(shape, dtype));
    }
    if (model.needs_sequence(method)) {
      // An id that no client is likely to have live.
      constexpr int kId = 2'000'000'011;
      request.step = {std::to_string(kId), true, true};
      body["parameters"] = {{"sequence_id", kId}, {"sequence_start", true}, {"sequence_end", true}};
    }
    try {
      model.check(method, binding.arrange(request));
    } catch (const StatusError&) {
      continue;
    }
    return curl_line(concat(url, "/v2/models/", percent_encoded(name), "/infer"), body, has_token);
  }
  return {};
}

}  // namespace torchrig::detail
