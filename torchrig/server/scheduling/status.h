#pragma once

#include <chrono>

#include "torchrig/core/text.h"

namespace torchrig::detail {

using ServerClock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

/// How a request has ended. Each protocol has its own codes for these.
enum class Status : uint8_t {
  Ok,
  InvalidArgument,
  NotFound,
  Conflict,
  TooLarge,
  QueueFull,
  ModelFailed,
  Unavailable,
};

/// An error for a client.
struct StatusError : Error {
  template <typename... Parts>
  explicit StatusError(Status own, const Parts&... parts) : Error(concat(parts...)), status(own) {}

  /// For protocols that name the request's key and the kind of fault. The code is a literal.
  StatusError about(std::string own_key, const char* own_code = nullptr) && {
    key = std::move(own_key);
    code = own_code;
    return std::move(*this);
  }

  Status status;
  std::string key;
  const char* code = nullptr;
};

template <typename... Parts>
[[noreturn]] void bad_key(const std::string& key, const Parts&... parts) {
  throw StatusError(Status::InvalidArgument, parts...).about(key);
}

template <typename... Parts>
[[noreturn]] void bad_request(const Parts&... parts) {
  throw StatusError(Status::InvalidArgument, parts...);
}

inline StatusError answer_too_large(int64_t bytes, int64_t most) {
  return StatusError(
      Status::TooLarge, "The answer could take ", format_bytes(bytes),
      ", which is past the limit of ", format_bytes(most),
      ". Send fewer rows, ask for binary outputs, or raise the server's --max-body.");
}

/// For what a model threw. An index or a value that is out of range is the client's fault.
StatusError status_error_for(const std::exception& error);

/// An exception's message without stack frames, a model's source, or the folders of paths.
std::string reason_for_clients(const std::exception& error);

}  // namespace torchrig::detail
