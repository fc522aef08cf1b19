#include <algorithm>
#include <array>

#include "torchrig/text/old_unicode.h"
#include "torchrig/text/parts.h"
#include "torchrig/text/pattern.h"
#include "torchrig/text/unicode.h"

namespace torchrig::detail {
namespace {

// BERT's, which makes a word of each.
constexpr auto kIdeographs = std::to_array<CodeRange>({{0x3400, 0x4dbf},
                                                       {0x4e00, 0x9fff},
                                                       {0xf900, 0xfaff},
                                                       {0x20000, 0x2a6df},
                                                       {0x2a700, 0x2b81f},
                                                       {0x2b920, 0x2ceaf},
                                                       {0x2f800, 0x2fa1f}});

std::string without_characters(std::string_view text, bool (*goes)(char32_t)) {
  std::string kept;
  kept.reserve(text.size());
  for_each_character(text, [&](char32_t code, std::string_view bytes) {
    if (!goes(code)) kept += bytes;
  });
  return kept;
}

Normalizer bert_normalizer(const Json& step) {
  const bool cleans = step.at("clean_text");
  const bool parts_ideographs = step.at("handle_chinese_chars");
  const bool lowers = step.at("lowercase");
  const bool strips_accents = value_or(step, "strip_accents", lowers);
  return [=](const std::string& given) {
    std::string text;
    text.reserve(given.size());
    for_each_character(given, [&](char32_t code, std::string_view bytes) {
      const bool is_layout = code == '\t' || code == '\n' || code == '\r';
      if (cleans && !is_layout && (code == 0xfffd || is_invisible(code))) return;
      const bool stands_alone = parts_ideographs && is_among(code, kIdeographs);
      if (stands_alone) text += ' ';
      text += cleans && is_white_space(code) ? " " : bytes;
      if (stands_alone) text += ' ';
    });
    if (strips_accents)
      text = without_characters(normalized(std::move(text), {false, false}), is_nonspacing_mark);
    return lowers ? unicode_lower_case(text) : text;
  };
}

Normalizer nmt_normalizer() {
  const Pattern dropped = Pattern::regex(R"([\x01-\x08\x0b\x0e-\x1f\x7f\u008f\u009f])");
  const Pattern spaces =
      Pattern::regex(R"([\t\n\f\r\u1680\u200b-\u200f\u2028\u2029\u2581\ufeff\ufffd])");
  return [=](const std::string& text) { return spaces.replaced(dropped.replaced(text, ""), " "); };
}

Normalizer normalizer_step(const Json& step) {
  const std::string type = step.at("type");
  if (type == "BertNormalizer") return bert_normalizer(step);
  if (type == "Precompiled") return read_precompiled(step);
  if (type == "Nmt") return nmt_normalizer();
  if (type == "Lowercase") return unicode_lower_case;
  if (type == "StripAccents")
    return [](const std::string& text) { return without_characters(text, is_mark); };
  if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
    return [form = NormalForm{type.back() == 'C', type[2] == 'K'}](std::string text) {
      return normalized(std::move(text), form);
    };
  }
  if (type == "Prepend") {
    return [start = step.at("prepend").get<std::string>()](const std::string& text) {
      return text.empty() ? text : start + text;
    };
  }
  if (type == "Replace") {
    return [pattern = Pattern::read(step.at("pattern")),
            content = step.at("content").get<std::string>()](const std::string& text) {
      return pattern.replaced(text, content);
    };
  }
  if (type == "Strip") {
    return [left = step.at("strip_left").get<bool>(),
            right = step.at("strip_right").get<bool>()](std::string_view text) {
      if (left) text = without_leading_space(text);
      return std::string(right ? without_trailing_space(text) : text);
    };
  }
  refuse_part("normalizer", step);
}

}  // namespace

Normalizer read_normalizer(const Json& part) {
  std::vector<Normalizer> steps;
  for (const Json* step : steps_of(part, "normalizers")) steps.push_back(normalizer_step(*step));
  return [steps = std::move(steps)](std::string text) {
    const size_t before = text.size();
    for (const Normalizer& step : steps) {
      text = step(std::move(text));
      require_bounded_growth(before, text.size());
    }
    return text;
  };
}

}  // namespace torchrig::detail
