#pragma once

#include "torchrig/server/repository.h"

namespace torchrig::detail {

/// What a request's path asks for.
struct Route {
  enum class Kind : uint8_t {
    Health,
    Server,
    Index,
    Metrics,
    Statistics,
    Ready,
    Metadata,
    Config,
    Infer
  };

  /// Throws a StatusError for a path or a method that the server has not.
  static Route of(const HttpCall& call);

  Kind kind;
  std::string model = {};
  std::string version = {};
};

/// The answer to all but Infer. It may load programs.
HttpReply describe(const Route& route, const HttpCall& call, Repository& repository,
                   int64_t worker_restarts);

/// A shell command that calls the model with ones. Empty if it would be long, or the types are
/// unknown.
std::string curl_command(const std::string& url, const std::string& name, const ServedModel& model,
                         bool has_token);

}  // namespace torchrig::detail
