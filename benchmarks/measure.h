#pragma once

#include <algorithm>
#include <chrono>
#include <fstream>
#include <functional>
#include <string>
#include <vector>

inline double milliseconds(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
      .count();
}

inline double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

/// The median time of `runs` calls, after a fifth as many to warm up.
inline double median_milliseconds(int64_t runs, const std::function<void()>& work) {
  for (int64_t i = 0; i < std::max<int64_t>(1, runs / 5); ++i) work();
  std::vector<double> times(runs);
  for (double& time : times) time = milliseconds(work);
  return median(times);
}

/// A figure of /proc/self/status in MiB: "VmRSS" for the memory in use, "VmHWM" for its peak.
inline double memory_mib(const std::string& figure, const char* file = "/proc/self/status") {
  std::ifstream status(file);
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(figure + ':')) return std::stod(line.substr(figure.size() + 1)) / 1024;
  }
  return 0;
}

inline void reset_peak_memory() {
  std::ofstream("/proc/self/clear_refs") << "5";
}
