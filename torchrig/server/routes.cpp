#include "torchrig/server/routes.h"

#include <charconv>
#include <iomanip>
#include <ranges>

#include <ATen/ATen.h>

namespace torchrig::detail {
namespace {

using Records = std::vector<std::shared_ptr<ModelRecord>>;

std::string percent_decoded(std::string_view text) {
  std::string plain;
  for (size_t i = 0; i < text.size(); ++i) {
    auto byte = static_cast<uint8_t>(text[i]);
    if (byte == '%') {
      const std::string_view digits = text.substr(i + 1, 2);
      if (digits.size() != 2 ||
          std::from_chars(digits.begin(), digits.end(), byte, 16).ptr != digits.end())
        bad_request("The path has a % without two hex digits. Write that sign as %25.");
      i += 2;
    }
    plain += static_cast<char>(byte);
  }
  return plain;
}

std::string percent_encoded(const std::string& text) {
  std::string encoded;
  for (const unsigned char c : text) {
    const bool is_plain = c < 0x80 && (std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.');
    encoded += is_plain ? std::string(1, static_cast<char>(c))
                        : concat('%', std::hex, std::setw(2), std::setfill('0'), int{c});
  }
  return encoded;
}

// /v2/models/NAME[/versions/VERSION][/ACTION]
std::optional<Route> model_route(std::string_view rest) {
  using enum Route::Kind;
  std::vector<std::string> parts;
  for (const auto part : std::views::split(rest, '/'))
    parts.push_back(percent_decoded({part.begin(), part.end()}));
  if (parts.empty() || parts[0].empty()) return {};
  Route route{Metadata, parts[0]};
  const size_t action = parts.size() > 2 && parts[1] == "versions" ? 3 : 1;
  if (action == 3) route.version = parts[2];
  if (parts.size() == action) return route;
  static const std::map<std::string, Route::Kind> actions{
      {"infer", Infer}, {"ready", Ready}, {"stats", Statistics}, {"config", Config}};
  const auto found = actions.find(parts[action]);
  if (found == actions.end() || parts.size() > action + 1) return {};
  route.kind = found->second;
  return route;
}

Json tensors_json(const std::vector<ServedTensor>& tensors, bool is_config) {
  Json all = Json::array();
  for (const auto& [name, dtype, shape] : tensors) {
    all.push_back(is_config
                      ? Json{{"name", name},
                             {"data_type", concat("TYPE_", datatype_name(dtype))},
                             {"dims", shape}}
                      : Json{{"name", name}, {"datatype", datatype_name(dtype)}, {"shape", shape}});
  }
  return all;
}

Json model_json(const Route& route, Repository& repository) {
  const Repository::Found found = repository.find(route.model, route.version);
  const ServedModel& model = found.ready();
  const auto& [inputs, outputs, max_batch, shared_state] = model.signature;
  if (route.kind == Route::Kind::Ready) return {{"name", route.model}, {"ready", true}};
  // Triton's tools read this. A max_batch_size of 0 says that the shapes are whole.
  if (route.kind == Route::Kind::Config)
    return {{"name", route.model},
            {"platform", model.platform},
            {"max_batch_size", 0},
            {"input", tensors_json(inputs, true)},
            {"output", tensors_json(outputs, true)}};
  Json versions = Json::array();
  for (const auto& record : repository.versions(route.model, route.version))
    versions.insert(versions.begin(), record->version);
  return {{"name", route.model},
          {"versions", versions},
          {"platform", model.platform},
          {"inputs", tensors_json(inputs, false)},
          {"outputs", tensors_json(outputs, false)}};
}

Json index_json(const HttpCall& call, Repository& repository) {
  const Json asked = call.body.size() < 1000
                         ? Json::parse(call.body.empty() ? "{}" : call.body, nullptr, false)
                         : Json();
  if (!asked.is_object()) bad_request(R"(The body must be empty, or such as {"ready": true}.)");
  Json all = Json::array();
  for (const auto& record : repository.all()) {
    Json entry = {{"name", record->name}, {"version", record->version}, {"state", "READY"}};
    try {
      repository.find(record->name, record->version).ready();
    } catch (const StatusError& status_error) {
      if (asked.value("ready", Json()) == true) continue;
      entry.update({{"state", "UNAVAILABLE"}, {"reason", status_error.what()}});
    }
    all.push_back(std::move(entry));
  }
  return all;
}

std::vector<NamedStatistics> statistics_of(const Records& records) {
  std::vector<NamedStatistics> all;
  for (const auto& record : records) all.push_back(record->statistics());
  return all;
}

std::string shell_word(const std::string& text) {
  std::string word = "'";
  for (const char c : text) word += c == '\'' ? "'\\''" : std::string(1, c);
  return word + '\'';
}

}  // namespace

Route Route::of(const HttpCall& call) {
  using enum Kind;
  static const std::map<std::string, Kind, std::less<>> plain{{"/v2/health/live", Health},
                                                              {"/v2/health/ready", Health},
                                                              {"/v2", Server},
                                                              {"/v2/repository/index", Index},
                                                              {"/metrics", Metrics},
                                                              {"/v2/models/stats", Statistics}};
  constexpr std::string_view kModels = "/v2/models/";
  std::string_view path = call.path;
  if (path.ends_with('/')) path.remove_suffix(1);
  const auto found = plain.find(path);
  const std::optional<Route> route = found != plain.end() ? Route{found->second}
                                     : path.starts_with(kModels)
                                         ? model_route(path.substr(kModels.size()))
                                         : std::nullopt;
  if (!route)
    throw StatusError(kNotFound, "There is nothing at ", quote(call.path),
                      ". For inference, POST to /v2/models/NAME/infer.");
  if (route->kind != Index && call.is_post != (route->kind == Infer))
    throw StatusError(kWrongMethod, quote(call.path), " takes ", call.is_post ? "GET." : "POST.");
  return *route;
}

HttpReply describe(const Route& route, const HttpCall& call, Repository& repository,
                   int64_t worker_restarts) {
  switch (route.kind) {
    case Route::Kind::Health:
      return {kOk, R"({"live":true,"ready":true})"};
    case Route::Kind::Server:
      return {kOk, json_text({{"name", "torchrig"},
                              {"version", TORCHRIG_VERSION},
                              {"extensions",
                               {"binary_tensor_data", "model_configuration", "model_repository",
                                "statistics"}}})};
    case Route::Kind::Index:
      return {kOk, json_text(index_json(call, repository))};
    case Route::Kind::Metrics:
      return {kOk, metrics_text(statistics_of(repository.all()), worker_restarts),
              "text/plain; version=0.0.4; charset=utf-8"};
    case Route::Kind::Statistics:
      return {kOk, json_text(statistics_json(statistics_of(
                       route.model.empty() ? repository.all()
                                           : repository.versions(route.model, route.version))))};
    default:
      return {kOk, json_text(model_json(route, repository))};
  }
}

std::string curl_command(const std::string& url, const std::string& name, const ServedModel& model,
                         bool has_token) {
  constexpr int64_t kMostValues = 256;
  // A free size may have a least value, or have to be even.
  for (int64_t free = 1; free <= 16 && model.has_types; ++free) {
    TensorsByName tensors;
    Json inputs = tensors_json(model.signature.inputs, false);
    double values = 0;
    for (auto [own, dtype, shape] : model.signature.inputs) {
      std::ranges::replace(shape, -1, free);
      values += std::accumulate(shape.begin(), shape.end(), 1.0, std::multiplies());
      if (values > kMostValues) return {};
      inputs[tensors.size()].update(
          {{"shape", shape}, {"data", std::vector(c10::multiply_integers(shape), 1)}});
      tensors.emplace_back(own, at::ones(shape, dtype));
    }
    try {
      model.arrange(tensors);
    } catch (const StatusError&) {
      continue;
    }
    return concat(
        "curl ", url, "/v2/models/", percent_encoded(name), "/infer",
        has_token ? R"( -H "Authorization: Bearer $TORCHRIG_TOKEN")" : "", " -d ",
        shell_word(Json{{"inputs", inputs}}.dump(-1, ' ', true, Json::error_handler_t::replace)));
  }
  return {};
}

}  // namespace torchrig::detail
