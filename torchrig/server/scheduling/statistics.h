#pragma once

#include <array>
#include <map>
#include <mutex>

#include "torchrig/core/scope.h"
#include "torchrig/server/scheduling/status.h"

namespace torchrig::detail {

struct ResidencyStatistics {
  int64_t loads = 0;
  int64_t evictions = 0;
  int64_t workers_lost = 0;
  int64_t bytes_in_use = 0;
  bool is_resident = false;
};

/// The requests that one version of a model has had since the server started, over all its files.
struct RequestStatistics {
  struct Total {
    void add(ServerClock::duration time, int64_t times = 1) {
      count += times;
      ns += times * std::chrono::nanoseconds(time).count();
    }
    int64_t count = 0;
    int64_t ns = 0;
  };

  /// Joining the inputs, running the model, and cutting the outputs.
  using Times = std::array<ServerClock::duration, 3>;
  using Stages = std::array<Total, 3>;

  /// The upper ends of the buckets of latencies, in seconds.
  static constexpr std::array kLatencies{0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1,
                                         0.25,    1.0,   2.5,    10.0, 60.0};

  void add_answer(Status status, ServerClock::time_point arrival);
  void add_execution(int64_t rows, int64_t requests, const Times& times);
  /// Over about the last ten seconds.
  double answers_a_second() const;

  std::map<Status, int64_t> answers;
  std::array<int64_t, kLatencies.size() + 1> latencies{};
  Total success;
  Total fail;
  Total queue;
  Stages compute;
  std::map<int64_t, Stages> executions;  ///< By rows.
  int64_t rows = 0;
  /// Requests that ran in one call with those of other models.
  int64_t mixed = 0;
  /// Of the texts that were answered.
  int64_t tokens = 0;
  ServerClock::time_point last_answer;
  double rate_at_last_answer = 0;
};

/// One version of one name. Any thread may count in it.
class Tally : Immovable {
 public:
  Tally(std::string own_name, std::string own_version)
      : name(std::move(own_name)), version(std::move(own_version)) {}

  template <typename Change>
  void count(const Change& change) {
    const std::scoped_lock lock(counting_);
    change(requests_);
  }
  RequestStatistics requests() const {
    const std::scoped_lock lock(counting_);
    return requests_;
  }

  const std::string name;
  const std::string version;

 private:
  mutable std::mutex counting_;
  RequestStatistics requests_;
};

}  // namespace torchrig::detail
