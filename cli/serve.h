#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace torchrig::cli {

struct ServeOptions {
  std::string folder;
  std::string host = "127.0.0.1";
  int port = 8000;
  /// With 0, these two follow the memory that is spare.
  int64_t capacity_bytes = 0;
  int64_t max_state_bytes = 0;
  int workers = 1;
  std::string device = "cpu";
  double timeout_seconds = 60;
  /// 0 for a quarter of that.
  double call_seconds = 0;
  double idle_seconds = 120;
  int max_queue = 256;
  int max_connections = 10'000;
  int64_t max_body_bytes = 64 << 20;
  std::vector<std::string> libraries;
  size_t max_programs = 1000;
  std::vector<std::string> preload;
  std::vector<std::string> pin;
  std::string log_level = "info";
  std::string log_format = "text";
  bool trust_native_code = false;
  bool allow_no_token = false;
};

/// The hidden command that a worker is started with.
constexpr const char* kWorkerCommand = "serve-worker";

/// Until SIGTERM or SIGINT. Both end the process.
int serve(const ServeOptions& options);
int serve_as_worker();

}  // namespace torchrig::cli
