#pragma once

#include <string>

#include "torchrig/core/scope.h"

namespace torchrig::detail {

enum class LogLevel : uint8_t { Info, Warning, Error };

struct LogOptions {
  LogLevel least = LogLevel::Info;
  bool is_json = false;
};

/// Writes whole lines to stderr, from any thread, each with the time and its level.
class Log : Immovable {
 public:
  explicit Log(LogOptions options) : options_(options) {}

  /// `event` is a word for programs to match. `model` may be empty.
  void write(LogLevel level, const char* event, const std::string& model,
             const std::string& message) const;

 private:
  LogOptions options_;
};

}  // namespace torchrig::detail
