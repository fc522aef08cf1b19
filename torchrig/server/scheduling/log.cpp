#include "torchrig/server/scheduling/log.h"

#include <chrono>
#include <cstdio>
#include <iomanip>

#include "torchrig/core/text.h"
#include "torchrig/io/json.h"

namespace torchrig::detail {
namespace {

std::string time_in_utc() {
  const auto now = std::chrono::system_clock::now();
  const std::time_t seconds = std::chrono::system_clock::to_time_t(now);
  std::tm parts{};
  ::gmtime_r(&seconds, &parts);
  return concat(std::put_time(&parts, "%FT%T."), std::setw(3), std::setfill('0'),
                now.time_since_epoch() / std::chrono::milliseconds(1) % 1000, 'Z');
}

// As escape(), but for quotes and backslashes: the names in a message are quoted already.
std::string on_one_line(std::string_view message) {
  std::string line;
  for (size_t end = 0; (end = message.find_first_of("\"\\")) != std::string_view::npos;) {
    line += escape(message.substr(0, end)) + message[end];
    message.remove_prefix(end + 1);
  }
  return line + escape(message);
}

}  // namespace

void Log::write(LogLevel level, const char* event, const std::string& model,
                const std::string& message) const {
  if (level < options_.least) return;
  const char* const name = std::array{"INFO", "WARNING", "ERROR"}[static_cast<size_t>(level)];
  std::string line;
  if (options_.is_json) {
    Json entry{{"time", time_in_utc()}, {"level", name}, {"event", event}, {"message", message}};
    if (!model.empty()) entry["model"] = model;
    line = entry.dump(-1, ' ', true, Json::error_handler_t::replace);
  } else {
    line = concat(time_in_utc(), ' ', name, ' ', model.empty() ? "" : quote(model) + ": ",
                  on_one_line(message));
  }
  std::ignore = std::fputs((line + '\n').c_str(), stderr);
}

}  // namespace torchrig::detail
