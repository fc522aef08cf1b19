#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <string>

#include "torchrig/core/scope.h"
#include "torchrig/server/status_error.h"

// HTTP/1.1, on one thread for all connections. It knows nothing of tensors.
namespace torchrig::detail {

using ServerClock = std::chrono::steady_clock;

struct HttpOptions {
  std::string host;
  int port;
  std::string token;
  std::chrono::milliseconds timeout;
  std::chrono::milliseconds idle_timeout;
  int max_connections;
  int64_t max_body_bytes;
  bool allow_no_token;
};

struct HttpReply {
  HttpStatus status = kOk;
  std::string body = {};
  const char* content_type = "application/json";
  /// If not 0, binary data follows this much JSON.
  size_t json_bytes = 0;
};

/// {"error": message}
HttpReply error_reply(HttpStatus status, std::string_view message);

/// A request, and the way back to its client. Any thread may use it.
class HttpCall : Immovable {
 public:
  virtual ~HttpCall() = default;

  /// Only the first answer counts. At the deadline that is a 503.
  virtual void answer(HttpReply reply) = 0;
  /// Brings the deadline forward, to this long after the arrival.
  virtual void limit_time(std::chrono::microseconds time) = 0;

  bool is_post = false;
  std::string path;
  std::string body;
  /// The header Inference-Header-Content-Length.
  std::string json_bytes;
  ServerClock::time_point arrival = ServerClock::now();
  std::atomic<bool> client_has_left = false;
  std::atomic<bool> is_overdue = false;
};

class HttpServer : Immovable {
 public:
  /// Runs on the server's thread, so it must be quick. It must not throw.
  using Handler = std::function<void(const std::shared_ptr<HttpCall>&)>;

  HttpServer(const HttpOptions& options, Handler handler);
  /// No HttpCall may outlive it.
  ~HttpServer();

  /// Stops listening, and returns when each request that had begun has its answer.
  void drain();

  int port() const;
  /// Such as "http://127.0.0.1:8000".
  std::string url() const;

  struct State;

 private:
  std::unique_ptr<State> state_;
};

}  // namespace torchrig::detail
