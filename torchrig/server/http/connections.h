#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "torchrig/core/scope.h"
#include "torchrig/server/scheduling/status.h"

// HTTP/1.1, on one thread for all connections. It knows nothing of tensors.
namespace torchrig::detail {

/// Large requests, and large answers, share room for this many of the largest bodies.
constexpr int64_t kLargestBodiesAtOnce = 8;
/// So that one answer that is never read leaves room for others.
constexpr int64_t kLargestAnswerInBodies = kLargestBodiesAtOnce / 2;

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
  /// As in StatusError.
  struct Fault {
    std::string message = {};
    std::string key = {};
    const char* code = nullptr;
  };

  int status = 200;
  std::string body = {};
  const char* content_type = "application/json";
  /// Whole lines, each with its line end.
  std::string headers = {};
  /// If it is an error.
  std::optional<Fault> fault = {};
};

int http_status(Status status);
/// {"error": message}
HttpReply error_reply(int status, std::string_view message);
inline HttpReply error_reply(const StatusError& error) {
  HttpReply reply = error_reply(http_status(error.status), error.what());
  reply.fault = {error.what(), error.key, error.code};
  return reply;
}

/// The body that an error has under /v1.
std::string openai_error_text(const HttpReply& reply);

/// A request, and the way back to its client. Any thread may use it.
class HttpCall : Immovable {
 public:
  enum class Stage : uint8_t { Waiting, Running, Promised, Overdue };

  virtual ~HttpCall() = default;

  /// Only the first answer counts. At the deadline that is a 503, unless one is promised. `make`
  /// runs on the connections' thread, so it must be quick, and must not throw.
  virtual void answer_with(std::function<HttpReply()> make) = 0;
  void answer(HttpReply reply) {
    answer_with([reply = std::move(reply)]() mutable { return std::move(reply); });
  }
  /// It is overdue if it is still waiting this long after its arrival.
  virtual void limit_wait(std::chrono::microseconds time) = 0;
  /// These throw a StatusError unless the server has room for a body of that size.
  virtual void reserve_for_request(uint64_t bytes) = 0;
  virtual void reserve_for_answer(uint64_t bytes) = 0;

  /// False if it is overdue.
  bool advance_to(Stage next) {
    for (Stage now = stage; now != Stage::Overdue;) {
      if (stage.compare_exchange_weak(now, next)) return true;
    }
    return false;
  }
  bool is_given_up() const { return stage == Stage::Overdue || client_has_left; }

  bool is_post = false;
  std::string path;
  std::string host;
  std::string body;
  /// Whether it is in gzip's format or zlib's.
  bool is_compressed = false;
  /// The header Inference-Header-Content-Length.
  std::string json_bytes;
  ServerClock::time_point arrival = ServerClock::now();
  std::atomic<Stage> stage = Stage::Waiting;
  std::atomic<bool> client_has_left = false;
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
