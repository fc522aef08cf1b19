#pragma once

#include "torchrig/core/text.h"

namespace torchrig::detail {

enum HttpStatus : uint16_t {
  kOk = 200,
  kBadRequest = 400,
  kUnauthorized = 401,
  kNotFound = 404,
  kWrongMethod = 405,
  kTooLarge = 413,
  kUnsupported = 415,
  kTooManyRequests = 429,
  kHeadersTooLarge = 431,
  kModelFailed = 500,
  kUnavailable = 503,
};

/// An error for a client.
struct StatusError : Error {
  template <typename... Parts>
  explicit StatusError(HttpStatus code, const Parts&... parts)
      : Error(concat(parts...)), status(code) {}

  HttpStatus status;
};

template <typename... Parts>
[[noreturn]] void bad_request(const Parts&... parts) {
  throw StatusError(kBadRequest, parts...);
}

}  // namespace torchrig::detail
