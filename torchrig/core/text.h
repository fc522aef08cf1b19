#pragma once

#include <cstdint>
#include <exception>
#include <sstream>
#include <string>
#include <string_view>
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

template <typename... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw Error(concat(parts...));
}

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

/// The message for the current errno.
std::string errno_text();

}  // namespace torchrig::detail
#pragma GCC visibility pop
