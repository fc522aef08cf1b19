#include <array>
#include <charconv>
#include <map>

#include "torchrig/text/parts.h"
#include "torchrig/text/pattern.h"
#include "torchrig/text/unicode.h"

namespace torchrig::detail {
namespace {

using Tokens = std::vector<std::string>;
using DecoderStep = std::function<Tokens(Tokens)>;

std::string joined_tokens(const Tokens& tokens, std::string_view between = "") {
  std::string text;
  for (const std::string& token : tokens)
    text.append(&token != tokens.data() ? between : "").append(token);
  return text;
}

// `change(token, is_first, is_last)` gives each token anew.
template <typename Change>
DecoderStep for_each_token(Change change) {
  return [change = std::move(change)](Tokens tokens) {
    for (size_t i = 0; i < tokens.size(); ++i)
      tokens[i] = change(tokens[i], i == 0, i + 1 == tokens.size());
    return tokens;
  };
}

Tokens from_printable_bytes(const Tokens& tokens) {
  static const auto bytes_by_character = [] {
    ska::flat_hash_map<char32_t, char> all;
    for (int byte = 0; byte < 256; ++byte) all[character_for_byte(byte)] = static_cast<char>(byte);
    return all;
  }();
  std::string all;
  for (const std::string& token : tokens) {
    std::string bytes;
    bool is_plain_text = false;
    for_each_character(token, [&](char32_t code, std::string_view /*bytes*/) {
      const auto found = bytes_by_character.find(code);
      is_plain_text = is_plain_text || found == bytes_by_character.end();
      if (!is_plain_text) bytes += found->second;
    });
    all += is_plain_text ? token : bytes;
  }
  return {with_faults_replaced(all)};
}

Tokens from_byte_tokens(Tokens tokens) {
  Tokens result;
  std::string bytes;
  const auto flush = [&] {
    if (!is_utf8(bytes)) {
      result.insert(result.end(), bytes.size(), "\xef\xbf\xbd");
    } else if (!bytes.empty()) {
      result.push_back(bytes);
    }
    bytes.clear();
  };
  for (std::string& token : tokens) {
    if (uint8_t byte = 0; token.size() == 6 && token.starts_with("<0x") && token[5] == '>' &&
                          std::from_chars(&token[3], &token[5], byte, 16).ptr == &token[5]) {
      bytes += static_cast<char>(byte);
    } else {
      flush();
      result.push_back(std::move(token));
    }
  }
  flush();
  return result;
}

DecoderStep word_piece_decoder(const Json& step) {
  std::vector<std::pair<Pattern, std::string>> mends;
  if (step.at("cleanup")) {
    for (const std::string end : {".", "?", "!", ","})
      mends.emplace_back(Pattern::literal(' ' + end), end);
    mends.emplace_back(Pattern::literal(" ' "), "'");
    mends.emplace_back(Pattern::literal(" do not"), " don't");
    for (const std::string end : {"n't", "'m", "'s", "'ve", "'re"})
      mends.emplace_back(Pattern::literal(' ' + end), end);
  }
  return for_each_token([mends, prefix = step.at("prefix").get<std::string>()](
                            std::string token, bool is_first, bool /*is_last*/) {
    if (!is_first) token = token.starts_with(prefix) ? token.substr(prefix.size()) : ' ' + token;
    for (const auto& [pattern, mended] : mends) token = pattern.replaced(token, mended);
    return token;
  });
}

DecoderStep strip_decoder(const Json& step) {
  const std::string content = step.at("content");
  const int64_t left = content.empty() ? 0 : step.at("start").get<int64_t>();
  const int64_t right = content.empty() ? 0 : step.at("stop").get<int64_t>();
  return for_each_token([=](std::string_view token, bool /*is_first*/, bool /*is_last*/) {
    for (int64_t i = 0; i < left && token.starts_with(content); ++i)
      token.remove_prefix(content.size());
    for (int64_t i = 0; i < right && token.ends_with(content); ++i)
      token.remove_suffix(content.size());
    return std::string(token);
  });
}

DecoderStep decoder_step(const Json& step) {
  const std::string type = step.at("type");
  if (type == "ByteLevel") return from_printable_bytes;
  if (type == "ByteFallback") return from_byte_tokens;
  if (type == "Fuse") return [](const Tokens& tokens) { return Tokens{joined_tokens(tokens)}; };
  if (type == "WordPiece") return word_piece_decoder(step);
  if (type == "Strip") return strip_decoder(step);
  if (type == "Replace") {
    return for_each_token(
        [pattern = Pattern::read(step.at("pattern")),
         content = step.at("content").get<std::string>()](const std::string& token, bool, bool) {
          return pattern.replaced(token, content);
        });
  }
  if (type == "Metaspace") {
    const bool was_prepended = value_or(step, "add_prefix_space", true) &&
                               value_or<std::string>(step, "prepend_scheme", "") != "never";
    return for_each_token(
        [was_prepended, mark = Pattern::literal(step.at("replacement").get<std::string>())](
            const std::string& token, bool is_first, bool) {
          return mark.replaced(token, is_first && was_prepended ? "" : " ");
        });
  }
  if (type == "BPEDecoder") {
    return for_each_token([suffix = Pattern::literal(step.at("suffix").get<std::string>())](
                              const std::string& token, bool, bool is_last) {
      return suffix.replaced(token, is_last ? "" : " ");
    });
  }
  refuse_part("decoder", step);
}

size_t bytes_in_tokens(const Tokens& tokens) {
  size_t bytes = tokens.size();
  for (const std::string& token : tokens) bytes += token.size();
  return bytes;
}

}  // namespace

Decoder read_decoder(const Json& part) {
  std::vector<DecoderStep> steps;
  for (const Json* step : steps_of(part, "decoders")) steps.push_back(decoder_step(*step));
  return [steps = std::move(steps), between = part.is_null() ? " " : ""](Tokens tokens) {
    const size_t before = bytes_in_tokens(tokens);
    for (const DecoderStep& step : steps) {
      tokens = step(std::move(tokens));
      require_bounded_growth(before, bytes_in_tokens(tokens));
    }
    return joined_tokens(tokens, between);
  };
}

}  // namespace torchrig::detail
