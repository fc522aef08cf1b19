#pragma once

#include <chrono>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <string>

namespace torchrig::detail {

using Moment = std::chrono::steady_clock::time_point;

inline Moment now() {
  return std::chrono::steady_clock::now();
}

inline double seconds_between(Moment start, Moment end) {
  return std::chrono::duration<double>(end - start).count();
}

/// A file in Chrome's trace format, which is whole after each span. Any thread may add to it.
class Timeline {
 public:
  /// With an empty path it does nothing.
  explicit Timeline(const std::filesystem::path& path);

  /// Adds a span on this thread's track, from `start` until now.
  void add(const char* category, const std::string& name, Moment start);

 private:
  std::mutex mutex_;
  std::ofstream file_;
  Moment origin_ = now();
};

}  // namespace torchrig::detail
