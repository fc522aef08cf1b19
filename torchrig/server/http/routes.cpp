#include "torchrig/server/http/routes.h"

#include <charconv>
#include <iomanip>
#include <map>
#include <ranges>

namespace torchrig::detail {
namespace {

using Actions = std::map<std::string, Route::Kind, std::less<>>;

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

// NAME[/versions/VERSION][/ACTION]
std::optional<Route> model_route(std::string_view rest, const Actions& actions) {
  std::vector<std::string> parts;
  for (const auto part : std::views::split(rest, '/'))
    parts.push_back(percent_decoded({part.begin(), part.end()}));
  if (parts.empty() || parts[0].empty()) return {};
  const size_t action = parts.size() > 2 && parts[1] == "versions" ? 3 : 1;
  const auto found = actions.find(parts.size() > action ? parts[action] : "");
  if (found == actions.end() || parts.size() > action + 1) return {};
  return Route{found->second, parts[0], action == 3 ? parts[2] : ""};
}

}  // namespace

std::string percent_encoded(const std::string& text) {
  std::string encoded;
  for (const unsigned char c : text) {
    const bool is_plain =
        c < 0x80 && (std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.' || c == ':');
    encoded += is_plain ? std::string(1, static_cast<char>(c))
                        : concat('%', std::hex, std::setw(2), std::setfill('0'), int{c});
  }
  return encoded;
}

Route Route::of(std::string_view whole) {
  using enum Kind;
  static const Actions plain{{"", Page},
                             {"/v2/health/live", Live},
                             {"/v2/health/ready", Ready},
                             {"/v2", Server},
                             {"/v2/repository/index", Index},
                             {"/metrics", Metrics},
                             {"/v1/models", Models},
                             {"/v1/embeddings", Embeddings},
                             {"/v1/rerank", Rerank},
                             {"/v1/classify", Classify},
                             {"/v2/models/stats", Statistics}};
  static const std::map<std::string, Actions> by_model{
      {"/v2/models/",
       {{"", Metadata},
        {"infer", Infer},
        {"ready", ModelReady},
        {"stats", Statistics},
        {"config", Config}}},
      {"/v1/models/", {{"", Models}}},
      {"/v2/repository/models/", {{"load", Load}, {"unload", Unload}}}};
  const std::string_view path = whole.substr(0, whole.size() - (whole.ends_with('/') ? 1 : 0));
  if (const auto found = plain.find(path); found != plain.end()) return {found->second};
  for (const auto& [start, actions] : by_model) {
    if (!path.starts_with(start)) continue;
    if (auto route = model_route(path.substr(start.size()), actions)) return std::move(*route);
  }
  throw StatusError(Status::NotFound, "There is nothing at ", quote(whole),
                    ". For inference, POST to /v2/models/NAME/infer, /v1/embeddings, /v1/rerank or "
                    "/v1/classify.");
}

bool Route::takes(bool is_post) const {
  using enum Kind;
  return kind == Index ||
         is_post == (kind == Infer || is_for_text() || kind == Load || kind == Unload);
}

}  // namespace torchrig::detail
