#include "torchrig/c_api/boundary.h"

namespace torchrig::c_api {
namespace {

thread_local std::string last_message;
thread_local const char* last_error = "";

torchrig_status status_of(Error::Kind kind) {
  switch (kind) {
    case Error::Kind::File:
      return TORCHRIG_ERROR_FILE;
    case Error::Kind::NewerFormat:
      return TORCHRIG_ERROR_NEWER_FORMAT;
    case Error::Kind::System:
    case Error::Kind::Capacity:
      return TORCHRIG_ERROR_SYSTEM;
    case Error::Kind::Communication:
      return TORCHRIG_ERROR_COMMUNICATION;
    case Error::Kind::Drift:
      return TORCHRIG_ERROR_DRIFT;
    case Error::Kind::Usage:
    case Error::Kind::Unset:
      break;
  }
  return TORCHRIG_ERROR_USAGE;
}

torchrig_status keep_message(const char* function) {
  try {
    throw;
  } catch (const std::exception& error) {
    last_message = detail::concat(function, ": ", detail::reason(error));
    return status_of(detail::kind_of(error));
  } catch (...) {
    last_message = detail::concat(function, ": An operator threw an exception of an unknown type.");
    return TORCHRIG_ERROR_USAGE;
  }
}

}  // namespace

torchrig_status report_exception(const char* function) noexcept {
  try {
    const torchrig_status status = keep_message(function);
    last_error = last_message.c_str();
    return status;
  } catch (...) {
    last_error = "There is no memory left, even for a message.";
    return TORCHRIG_ERROR_SYSTEM;
  }
}

bool is_recorded(uint32_t flags) {
  if (flags != 0 && flags != TORCHRIG_RECORD)
    fail("`flags` is ", flags, ". Give 0 or TORCHRIG_RECORD.");
  return flags == TORCHRIG_RECORD;
}

}  // namespace torchrig::c_api

const char* torchrig_last_error() {
  return torchrig::c_api::last_error;
}
