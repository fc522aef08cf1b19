// SentencePiece stores its map as a length, a double-array trie of that many bytes, and the
// replacements, each with a zero after it.

#include <cstring>
#include <optional>

#include "torchrig/core/base64.h"
#include "torchrig/text/parts.h"
#include "torchrig/text/unicode.h"

namespace torchrig::detail {
namespace {

class CharacterMap {
 public:
  explicit CharacterMap(std::string_view bytes) {
    uint32_t size = 0;
    if (bytes.size() >= sizeof size) std::memcpy(&size, bytes.data(), sizeof size);
    if (size < sizeof size || size > bytes.size() - sizeof size) reject();
    units_.resize(size / sizeof size);
    std::memcpy(units_.data(), bytes.data() + sizeof size, units_.size() * sizeof size);
    replacements_ = bytes.substr(sizeof size + size);
    if (!is_utf8(replacements_)) reject();
  }

  // The package maps a short grapheme whole, by the shortest key that starts it.
  std::string operator()(std::string_view text) const {
    constexpr size_t kShort = 5;
    std::string result;
    result.reserve(text.size());
    while (!text.empty()) {
      const std::string_view grapheme = text.substr(0, grapheme_bytes(text));
      text.remove_prefix(grapheme.size());
      if (const auto whole = grapheme.size() <= kShort ? find(grapheme) : std::nullopt) {
        result += *whole;
        continue;
      }
      for_each_character(grapheme, [&](char32_t /*code*/, std::string_view bytes) {
        result += find(bytes).value_or(bytes);
      });
    }
    return result;
  }

 private:
  [[noreturn]] static void reject() {
    fail("The tokenizer's precompiled_charsmap is damaged. Get a fresh copy of its file.");
  }

  static uint32_t offset_in(uint32_t unit) { return (unit >> 10U) << ((unit & 0x200U) >> 6U); }

  uint32_t unit_at(size_t place) const {
    if (place >= units_.size()) reject();
    return units_[place];
  }

  std::optional<std::string_view> find(std::string_view key) const {
    constexpr uint32_t kIsValue = 1U << 31U;
    constexpr uint32_t kHasValue = 0x100;
    size_t place = offset_in(units_[0]);
    for (const unsigned char byte : key) {
      const uint32_t unit = unit_at(place ^ byte);
      if (byte == 0 || (unit & (kIsValue | 0xffU)) != byte) break;
      place ^= byte ^ offset_in(unit);
      if ((unit & kHasValue) == 0) continue;
      const size_t start = unit_at(place) & ~kIsValue;
      if (start > replacements_.size() || continues_character(replacements_[start])) reject();
      return replacements_.c_str() + start;
    }
    return std::nullopt;
  }

  std::vector<uint32_t> units_;
  std::string replacements_;
};

}  // namespace

Normalizer read_precompiled(const Json& part) {
  return CharacterMap(from_base64(part.at("precompiled_charsmap").get<std::string>()).value_or(""));
}

}  // namespace torchrig::detail
