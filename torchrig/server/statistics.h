#pragma once

#include <map>
#include <mutex>

#include "torchrig/server/protocol.h"

namespace torchrig::detail {

/// What one version of a model has done since the server started, over all its files.
struct ModelStatistics {
  struct Total {
    void add(ServerClock::duration time, int64_t times = 1) {
      count += times;
      ns += times * std::chrono::nanoseconds(time).count();
    }
    int64_t count = 0;
    int64_t ns = 0;
  };

  /// The upper ends of the buckets of latencies, in seconds.
  static constexpr std::array kLatencies{0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1,
                                         0.25,    1.0,   2.5,    10.0, 60.0};

  void add_answer(HttpStatus status, ServerClock::duration latency);
  void add_execution(int64_t rows, int64_t requests, ServerClock::duration time);

  std::map<int, int64_t> answers;  ///< By status.
  std::array<int64_t, kLatencies.size() + 1> latencies{};
  Total success;
  Total fail;
  Total queue;
  Total compute;
  std::map<int64_t, Total> executions;  ///< By rows.
  int64_t rows = 0;
  int64_t last_inference_ms = 0;
  int64_t loads = 0;
  int64_t evictions = 0;
  int64_t workers_lost = 0;
  int64_t bytes_in_use = 0;
  bool is_ready = true;
};

struct NamedStatistics {
  std::string name;
  std::string version;
  ModelStatistics statistics;
};

/// The body of Triton's statistics.
Json statistics_json(const std::vector<NamedStatistics>& models);

/// Prometheus's text format.
std::string metrics_text(const std::vector<NamedStatistics>& models, int64_t worker_restarts);

}  // namespace torchrig::detail
