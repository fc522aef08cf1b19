#include "torchrig/server/scheduling/statistics.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace torchrig::detail {
namespace {

constexpr Seconds kRateWindow(10);

}  // namespace

double RequestStatistics::answers_a_second() const {
  return rate_at_last_answer * std::exp((last_answer - ServerClock::now()) / kRateWindow);
}

void RequestStatistics::add_answer(Status status, ServerClock::time_point arrival) {
  rate_at_last_answer = answers_a_second() + (1 / kRateWindow.count());
  last_answer = ServerClock::now();
  const auto latency = last_answer - arrival;
  ++answers[status];
  ++latencies[std::ranges::lower_bound(kLatencies, Seconds(latency).count()) - kLatencies.begin()];
  (status == Status::Ok ? success : fail).add(latency);
}

void RequestStatistics::add_execution(int64_t batch_rows, int64_t requests, const Times& times) {
  // Clients choose the rows, so large sizes share an entry.
  constexpr int64_t kLargestExact = 256;
  Stages& of_size = executions[batch_rows <= kLargestExact
                                   ? batch_rows
                                   : static_cast<int64_t>(std::bit_ceil<uint64_t>(batch_rows))];
  for (size_t i = 0; i < times.size(); ++i) {
    of_size[i].add(times[i]);
    compute[i].add(times[i], requests);
  }
  rows += batch_rows;
}

}  // namespace torchrig::detail
