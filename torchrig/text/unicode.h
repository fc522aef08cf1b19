#pragma once

// Characters as the `tokenizers` package sees them. All text is valid UTF-8, unless said.

#include <bit>
#include <string>
#include <string_view>

namespace torchrig::detail {

inline size_t character_bytes(char first) {
  return std::max(1, std::countl_one(static_cast<unsigned char>(first)));
}

inline bool continues_character(char byte) {
  return std::countl_one(static_cast<unsigned char>(byte)) == 1;
}

char32_t first_character(std::string_view text);
char32_t last_character(std::string_view text);
void append_character(std::string& text, char32_t code);

/// Calls `visit(code, bytes)` for each.
template <typename Visit>
void for_each_character(std::string_view text, const Visit& visit) {
  while (!text.empty()) {
    const std::string_view bytes = text.substr(0, character_bytes(text[0]));
    visit(bytes.size() == 1 ? static_cast<char32_t>(bytes[0]) : first_character(bytes), bytes);
    text.remove_prefix(bytes.size());
  }
}

bool is_white_space(char32_t code);
bool is_number_character(char32_t code);
/// With all of ASCII's signs.
bool is_punctuation(char32_t code);
/// A control, a format character, or one for private use.
bool is_invisible(char32_t code);
bool is_nonspacing_mark(char32_t code);
bool is_mark(char32_t code);

std::string_view without_leading_space(std::string_view text);
std::string_view without_trailing_space(std::string_view text);

/// One character at a time, so a final sigma is like any other.
std::string unicode_lower_case(std::string_view text);

struct NormalForm {
  bool composes;
  bool is_compatible;
};
std::string normalized(std::string text, NormalForm form);

/// The bytes of the first extended grapheme cluster.
size_t grapheme_bytes(std::string_view text);

/// From any bytes, with one U+FFFD for each start of a character that does not go on as it must.
std::string with_faults_replaced(std::string_view bytes);

}  // namespace torchrig::detail
