#pragma once

#include <cerrno>
#include <cstdint>
#include <exception>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include "torchrig/core/error.h"

#pragma GCC visibility push(default)
namespace torchrig::detail {

template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  (out << ... << parts);
  return std::move(out).str();
}

/// Why a call to the system has failed, as a part of a message.
struct SystemCause {
  std::error_code code{errno, std::generic_category()};

  friend std::ostream& operator<<(std::ostream& out, const SystemCause& cause) {
    return out << cause.code.message();
  }
};

/// Throws an Error of that kind, or of the kind System if a SystemCause is among the parts.
template <typename... Parts>
[[noreturn]] void fail_as(Error::Kind kind, const Parts&... parts) {
  throw Error((std::is_same_v<Parts, SystemCause> || ...) ? Error::Kind::System : kind,
              concat(parts...));
}

template <typename... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  fail_as(Error::Kind::Usage, parts...);
}

/// Removes the first character of UTF-8 text, unless that is empty or starts with other bytes.
std::optional<char32_t> take_character(std::string_view& text);

bool is_utf8(std::string_view text);

/// Makes foreign text safe for a terminal: controls, direction marks and broken UTF-8 are escaped.
std::string escape(std::string_view text);

/// Escaped, in double quotes, and cut short if it is very long.
std::string quote(std::string_view text);

/// The items with commas between them. Past `most`, the rest is only counted.
std::string comma_list(const std::vector<std::string>& items, size_t most = SIZE_MAX);

/// With its ASCII letters in lower case, whatever the locale.
std::string lower_case(std::string text);

/// "1.5 MiB"
std::string format_bytes(int64_t bytes);

/// "1,234,567"
std::string format_count(int64_t count);

/// An exception's message without the backtrace that LibTorch appends.
std::string reason(const std::exception& error);

/// Its own if it is an Error. A lack of memory is the system's.
Error::Kind kind_of(const std::exception& error);

}  // namespace torchrig::detail
#pragma GCC visibility pop
