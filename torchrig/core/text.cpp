#include "torchrig/core/text.h"

#include <algorithm>
#include <array>
#include <iomanip>
#include <locale>
#include <system_error>

#include <c10/util/Exception.h>
#include <rapidjson/encodings.h>
#include <rapidjson/memorystream.h>

namespace torchrig::detail {
namespace {

// The length of the printable character that starts `text`, or 0 if there is none.
size_t printable_length(std::string_view text) {
  const size_t length = text.size();
  const char32_t code = take_character(text).value_or(0);
  const bool controls = code < 0x20 || (code >= 0x7f && code < 0xa0);
  const bool reorders = (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
  return controls || reorders ? 0 : length - text.size();
}

}  // namespace

std::optional<char32_t> take_character(std::string_view& text) {
  rapidjson::MemoryStream in(text.data(), text.size());
  unsigned code = 0;
  if (text.empty() || !rapidjson::UTF8<>::Decode(in, &code)) return std::nullopt;
  text.remove_prefix(in.Tell());
  return code;
}

bool is_utf8(std::string_view text) {
  while (take_character(text)) {
  }
  return text.empty();
}

std::string escape(std::string_view text) {
  std::string out;
  while (!text.empty()) {
    const size_t length = printable_length(text);
    if (text[0] == '\\' || text[0] == '"') out += '\\';
    if (length > 0) {
      out += text.substr(0, length);
    } else if (text[0] == '\n') {
      out += "\\n";
    } else {
      constexpr std::string_view kHex = "0123456789abcdef";
      const auto byte = static_cast<unsigned char>(text[0]);
      out += {'\\', 'x', kHex[byte >> 4U], kHex[byte & 15U]};
    }
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return out;
}

std::string quote(std::string_view text) {
  constexpr size_t kLongest = 400;
  return '"' + escape(text.substr(0, kLongest)) + (text.size() > kLongest ? "\"..." : "\"");
}

std::string comma_list(const std::vector<std::string>& items, size_t most) {
  std::string out;
  for (size_t i = 0; i < std::min(items.size(), most); ++i) out += (i > 0 ? ", " : "") + items[i];
  if (items.size() > most) out += concat(" and ", items.size() - most, " more");
  return out;
}

std::string lower_case(std::string text) {
  for (char& c : text) c = std::tolower(c, std::locale::classic());
  return text;
}

std::string format_bytes(int64_t bytes) {
  if (bytes < 1024) return concat(bytes, " B");
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB"};
  double value = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; value >= 1024 && unit + 1 < kUnits.size(); ++unit) value /= 1024;
  return concat(std::fixed, std::setprecision(1), value, ' ', kUnits[unit]);
}

std::string format_count(int64_t count) {
  std::string digits = std::to_string(count);
  for (size_t at = digits.size(); at > (count < 0 ? 4U : 3U); at -= 3)
    digits.insert(at - 3, 1, ',');
  return digits;
}

std::string reason(const std::exception& error) {
  const std::string_view text = error.what();
  return std::string(text.substr(0, text.find("\nException raised from")));
}

Error::Kind kind_of(const std::exception& error) {
  if (const auto* own = dynamic_cast<const Error*>(&error)) return own->kind();
  const bool is_the_systems = dynamic_cast<const std::bad_alloc*>(&error) != nullptr ||
                              dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr ||
                              dynamic_cast<const std::system_error*>(&error) != nullptr;
  return is_the_systems ? Error::Kind::System : Error::Kind::Usage;
}

}  // namespace torchrig::detail
