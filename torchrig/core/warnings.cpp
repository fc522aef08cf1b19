#include "torchrig/core/warnings.h"

#include <atomic>
#include <cstdlib>
#include <iostream>
#include <mutex>
#include <set>
#include <utility>

#include "torchrig/core/text.h"

namespace torchrig {
namespace {

struct WarningState {
  std::mutex mutex;
  WarningHandler handler;
  std::set<std::string> given;
  std::atomic<int> rank = -1;
};

WarningState& warning_state() {
  static WarningState state;
  return state;
}

bool first_time(std::string key) {
  const std::scoped_lock lock(warning_state().mutex);
  return warning_state().given.insert(std::move(key)).second;
}

}  // namespace

WarningHandler set_warning_handler(WarningHandler handler) {
  const std::scoped_lock lock(warning_state().mutex);
  return std::exchange(warning_state().handler, std::move(handler));
}

void warn(const std::string& message) {
  std::unique_lock lock(warning_state().mutex);
  const WarningHandler handler = warning_state().handler;
  lock.unlock();
  if (handler) {
    handler(message);
  } else {
    std::cerr << "torchrig: warning: " + message + '\n';
  }
}

void rank_zero_warn(const std::string& message) {
  if (is_rank_zero()) warn(message);
}

void rank_zero_deprecation(std::string_view old_name, std::string_view replacement,
                           std::source_location site) {
  const std::string place = detail::concat(site.file_name(), ':', site.line());
  if (!first_time(detail::concat(place, ':', site.column()))) return;
  rank_zero_warn(
      detail::concat(place, ": ", old_name, " is deprecated. Use ", replacement, " instead."));
}

bool is_rank_zero() {
  if (const int rank = warning_state().rank; rank >= 0) return rank == 0;
  for (const char* name : {"RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"}) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return std::string_view(value) == "0";
  }
  return true;
}

void detail::set_process_rank(int rank) {
  warning_state().rank = rank;
}

void detail::warn_once(const std::string& message) {
  if (first_time(message)) warn(message);
}

void detail::rank_zero_warn_once(const std::string& message) {
  if (first_time(message)) rank_zero_warn(message);
}

}  // namespace torchrig
