#pragma once

#include "torchrig/server/http/connections.h"

namespace torchrig::detail {

/// What a request's path asks for.
struct Route {
  enum class Kind : uint8_t {
    Page,
    Live,
    Ready,
    Server,
    Index,
    Load,
    Unload,
    Metrics,
    Statistics,
    ModelReady,
    Metadata,
    Config,
    Infer,
    Models,
    Embeddings,
    Rerank,
    Classify
  };

  /// Throws a StatusError for a path that the server has not.
  static Route of(std::string_view path);

  bool takes(bool is_post) const;
  bool is_for_text() const { return kind >= Kind::Embeddings; }
  /// NAME or NAME:METHOD.
  std::string full_name() const { return method.empty() ? model : model + ':' + method; }

  Kind kind;
  std::string model = {};
  std::string version = {};
  std::string method = {};
};

std::string percent_encoded(const std::string& text);

}  // namespace torchrig::detail
