#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace torchrig::cli {

struct ServeOptions {
  std::string folder;
  std::string host = "127.0.0.1";
  int port = 8000;
  int64_t capacity_bytes = int64_t{4} << 30;
  int workers = 1;
  std::string device = "cpu";
  double timeout_seconds = 60;
  /// 0 for a quarter of that.
  double call_seconds = 0;
  double idle_seconds = 60;
  int max_queue = 256;
  int max_connections = 10'000;
  int64_t max_body_bytes = 64 << 20;
  std::vector<std::string> libraries;
  bool trust_native_code = false;
  bool allow_no_token = false;
};

/// The hidden command that a worker is started with.
constexpr const char* kWorkerCommand = "serve-worker";

/// Until SIGTERM or SIGINT. Both end the process.
int serve(const ServeOptions& options);
int serve_as_worker();

}  // namespace torchrig::cli
