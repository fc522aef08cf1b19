#include "torchrig/text/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <locale>
#include <vector>

#include "torchrig/core/text.h"
#include "torchrig/text/old_unicode.h"

namespace torchrig::detail {
namespace {

utf8proc_category_t category_of(char32_t code) {
  return utf8proc_category(static_cast<int32_t>(code));
}

bool is_in(utf8proc_category_t own, utf8proc_category_t first, utf8proc_category_t last) {
  return own >= first && own <= last;
}

bool is_ascii(std::string_view text) {
  return std::ranges::all_of(text, [](unsigned char byte) { return byte < 0x80; });
}

int combining_class(int32_t code) {
  return utf8proc_get_property(code)->combining_class;
}

// utf8proc's own ordering takes time by the square of a run of marks.
void order_marks(std::vector<int32_t>& codes) {
  const auto is_starter = [](int32_t code) { return combining_class(code) == 0; };
  for (auto end = codes.begin(); end != codes.end();) {
    const auto start = std::find_if_not(end, codes.end(), is_starter);
    end = std::find_if(start, codes.end(), is_starter);
    if (end - start > 1) std::ranges::stable_sort(start, end, {}, combining_class);
  }
}

}  // namespace

char32_t first_character(std::string_view text) {
  return take_character(text).value_or(0);
}

char32_t last_character(std::string_view text) {
  size_t start = text.size() - 1;
  while (continues_character(text[start])) --start;
  return first_character(text.substr(start));
}

void append_character(std::string& text, char32_t code) {
  if (code < 0x80) return text.push_back(static_cast<char>(code));
  std::array<uint8_t, 4> bytes{};
  const auto size = utf8proc_encode_char(static_cast<int32_t>(code), bytes.data());
  text.append(reinterpret_cast<const char*>(bytes.data()), size);
}

bool is_white_space(char32_t code) {
  if (code <= 0x85) return code == ' ' || (code >= '\t' && code <= '\r') || code == 0x85;
  return is_in(category_of(code), UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool is_number_character(char32_t code) {
  return is_in(category_of(code), UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NO);
}

bool is_punctuation(char32_t code) {
  static const auto& ascii = std::use_facet<std::ctype<char>>(std::locale::classic());
  if (code < 0x80) return ascii.is(std::ctype_base::punct, static_cast<char>(code));
  return is_among(code, kFormerPunctuation) ||
         (is_in(category_of(code), UTF8PROC_CATEGORY_PC, UTF8PROC_CATEGORY_PO) &&
          !is_among(code, kLaterClasses));
}

bool is_invisible(char32_t code) {
  const utf8proc_category_t category = category_of(code);
  return is_in(category, UTF8PROC_CATEGORY_CC, UTF8PROC_CATEGORY_CO) &&
         !is_among(code, kLaterClasses);
}

bool is_nonspacing_mark(char32_t code) {
  return code >= 0x300 &&
         (is_among(code, kFormerNonspacingMarks) ||
          (category_of(code) == UTF8PROC_CATEGORY_MN && !is_among(code, kLaterClasses)));
}

bool is_mark(char32_t code) {
  return code >= 0x300 && (is_among(code, kFormerMarks) ||
                           (is_in(category_of(code), UTF8PROC_CATEGORY_MN, UTF8PROC_CATEGORY_ME) &&
                            !is_among(code, kLaterForms)));
}

std::string_view without_leading_space(std::string_view text) {
  while (!text.empty() && is_white_space(first_character(text)))
    text.remove_prefix(character_bytes(text[0]));
  return text;
}

std::string_view without_trailing_space(std::string_view text) {
  while (!text.empty() && is_white_space(last_character(text))) {
    while (continues_character(text.back())) text.remove_suffix(1);
    text.remove_suffix(1);
  }
  return text;
}

std::string unicode_lower_case(std::string_view text) {
  std::string lower;
  lower.reserve(text.size());
  for_each_character(text, [&](char32_t code, std::string_view /*bytes*/) {
    append_character(lower, utf8proc_tolower(static_cast<int32_t>(code)));
    // The only letter that becomes two: I with a dot keeps its dot.
    if (code == 0x130) append_character(lower, 0x307);
  });
  return lower;
}

std::string normalized(std::string text, NormalForm form) {
  if (is_ascii(text)) return text;
  const auto decomposes = static_cast<utf8proc_option_t>(
      UTF8PROC_DECOMPOSE | (form.is_compatible ? UTF8PROC_COMPAT : 0));
  // NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange): they are flags.
  const auto composes = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
  std::string result;
  std::vector<int32_t> codes;
  const auto flush = [&] {
    order_marks(codes);
    if (form.composes)
      codes.resize(utf8proc_normalize_utf32(codes.data(), std::ssize(codes), composes));
    for (const int32_t code : codes) append_character(result, code);
    codes.clear();
  };
  for_each_character(text, [&](char32_t code, std::string_view bytes) {
    if (is_among(code, kLaterForms)) {
      flush();
      result += bytes;
      return;
    }
    // The longest decomposition has 18.
    std::array<int32_t, 32> parts;
    const auto count = utf8proc_decompose_char(static_cast<int32_t>(code), parts.data(),
                                               parts.size(), decomposes, nullptr);
    codes.insert(codes.end(), parts.begin(), parts.begin() + count);
  });
  flush();
  return result;
}

size_t grapheme_bytes(std::string_view text) {
  if (is_ascii(text.substr(0, 2))) return text.starts_with("\r\n") ? 2 : 1;
  int32_t state = 0;
  auto previous = static_cast<int32_t>(first_character(text));
  size_t end = character_bytes(text[0]);
  for (; end < text.size(); end += character_bytes(text[end])) {
    const auto next = static_cast<int32_t>(first_character(text.substr(end)));
    if (utf8proc_grapheme_break_stateful(previous, next, &state)) break;
    previous = next;
  }
  return end;
}

std::string with_faults_replaced(std::string_view bytes) {
  const auto could_start_character = [](std::string_view start) {
    std::string whole(start);
    whole.resize(character_bytes(start[0]), '\x80');
    return whole.size() > start.size() && is_utf8(whole);
  };
  std::string text;
  while (!bytes.empty()) {
    const std::optional<char32_t> code = take_character(bytes);
    append_character(text, code.value_or(0xfffd));
    if (code) continue;
    size_t size = 1;
    while (size < bytes.size() && could_start_character(bytes.substr(0, size + 1))) ++size;
    bytes.remove_prefix(size);
  }
  return text;
}

}  // namespace torchrig::detail
