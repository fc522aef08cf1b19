#include "torchrig/core/environment.h"

#include <sched.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdlib>
#include <fstream>
#include <thread>

#include "torchrig/core/cgroups.h"
#include "torchrig/core/text.h"

namespace torchrig::detail {

std::optional<std::string> env_text(const char* name) {
  const char* raw = std::getenv(name);
  const std::string value = raw != nullptr ? raw : "";
  const size_t first = value.find_first_not_of(" \t\r\n");
  if (first == std::string::npos) return std::nullopt;
  return value.substr(first, value.find_last_not_of(" \t\r\n") + 1 - first);
}

std::optional<int64_t> env_integer(const char* name, int64_t low, int64_t high) {
  const auto text = env_text(name);
  if (!text) return std::nullopt;
  int64_t value = 0;
  const char* end = text->data() + text->size();
  const auto [stop, error] = std::from_chars(text->data(), end, value);
  if (error != std::errc() || stop != end || value < low || value > high) {
    fail(name, " is ", quote(*text), ". Set it to a whole number from ", low, " to ", high, '.');
  }
  return value;
}

bool env_flag(const char* name) {
  const std::string value = lower_case(env_text(name).value_or("0"));
  if (value == "1" || value == "true" || value == "on" || value == "yes") return true;
  if (value == "0" || value == "false" || value == "off" || value == "no") return false;
  fail(name, " is ", quote(value), ". Set it to 1 or 0.");
}

int usable_cores(const std::filesystem::path& root) {
  cpu_set_t allowed;
  int64_t cores = ::sched_getaffinity(0, sizeof allowed, &allowed) == 0
                      ? CPU_COUNT(&allowed)
                      : static_cast<int>(std::thread::hardware_concurrency());
  for (const auto& [folder, is_version_1] : cgroups_of("cpu", root)) {
    // No limit is -1 in version 1, and "max" in version 2.
    int64_t quota = 0;
    int64_t period = 0;
    if (is_version_1) {
      std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
      std::ifstream(folder / "cpu.cfs_period_us") >> period;
    } else {
      std::ifstream(folder / "cpu.max") >> quota >> period;
    }
    if (quota > 0 && period > 0) cores = std::min(cores, (quota + period - 1) / period);
  }
  return static_cast<int>(std::max<int64_t>(cores, 1));
}

}  // namespace torchrig::detail
