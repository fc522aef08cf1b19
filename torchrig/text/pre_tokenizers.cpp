#include <map>
#include <span>

#include "torchrig/text/parts.h"
#include "torchrig/text/pattern.h"
#include "torchrig/text/unicode.h"

namespace torchrig::detail {
namespace {

// What becomes of a match when the text is cut there.
enum class Delimiter : uint8_t {
  Removed,
  Isolated,
  MergedWithPrevious,
  MergedWithNext,
  Contiguous
};

using Finder = std::function<void(std::string_view text, MatchSink visit)>;

Delimiter read_delimiter(const std::string& name) {
  using enum Delimiter;
  static const std::map<std::string, Delimiter> all{{"Removed", Removed},
                                                    {"Isolated", Isolated},
                                                    {"MergedWithPrevious", MergedWithPrevious},
                                                    {"MergedWithNext", MergedWithNext},
                                                    {"Contiguous", Contiguous}};
  if (!all.contains(name)) refuse_part("behavior", {{"type", name}});
  return all.at(name);
}

Finder finder_of(Pattern pattern) {
  return std::bind_front(&Pattern::for_each_match, std::move(pattern));
}

Finder finder_of(bool (*matches)(char32_t)) {
  return [matches](std::string_view text, MatchSink visit) {
    size_t at = 0;
    for_each_character(text, [&](char32_t code, std::string_view bytes) {
      if (matches(code)) visit(at, at + bytes.size());
      at += bytes.size();
    });
  };
}

bool joins_previous(Delimiter delimiter, bool was_match, bool is_match) {
  using enum Delimiter;
  return was_match == is_match ? delimiter == Contiguous
                               : delimiter == (is_match ? MergedWithPrevious : MergedWithNext);
}

PreTokenizer splitter(Finder find, Delimiter delimiter, bool inverts = false) {
  return [=, find = std::move(find)](std::string_view text, bool is_first, WordSink next) {
    size_t start = 0;
    size_t end = 0;
    bool was_match = false;
    const auto flush = [&] {
      if (end > start && (delimiter != Delimiter::Removed || !was_match))
        next(text.substr(start, end - start), is_first && start == 0);
      start = end;
    };
    const auto add_span = [&](size_t span_end, bool is_match) {
      if (!joins_previous(delimiter, was_match, is_match)) flush();
      end = span_end;
      was_match = is_match;
    };
    find(text, [&](size_t match_start, size_t match_end) {
      if (match_start > end) add_span(match_start, inverts);
      add_span(match_end, !inverts);
    });
    if (text.size() > end) add_span(text.size(), inverts);
    flush();
  };
}

void add_byte_level(const Json& step, std::vector<PreTokenizer>& steps) {
  if (step.at("add_prefix_space")) {
    steps.emplace_back([](std::string_view text, bool is_first, WordSink next) {
      next(text.starts_with(' ') ? std::string(text) : ' ' + std::string(text), is_first);
    });
  }
  // GPT-2's words.
  if (value_or(step, "use_regex", true))
    steps.push_back(
        splitter(finder_of(Pattern::regex(
                     R"('(?:[stmd]|re|ve|ll)| ?(?:\p{L}+|\p{N}+|[^\s\p{L}\p{N}]+)|\s+(?!\S)|\s+)")),
                 Delimiter::Isolated));
  steps.emplace_back([](std::string_view text, bool is_first, WordSink next) {
    std::string printable;
    for (const unsigned char byte : text) append_character(printable, character_for_byte(byte));
    next(printable, is_first);
  });
}

void add_metaspace(const Json& step, std::vector<PreTokenizer>& steps) {
  const std::string mark = step.at("replacement");
  const auto scheme = value_or<std::string>(
      step, "prepend_scheme", value_or(step, "add_prefix_space", true) ? "always" : "never");
  if (scheme != "always" && scheme != "first" && scheme != "never")
    refuse_part("prepend_scheme", {{"type", scheme}});
  if (mark.empty() || mark.size() != character_bytes(mark[0]))
    fail("its Metaspace has a replacement that is not one character. Get a fresh copy of it.");
  steps.emplace_back([mark, always = scheme == "always", first = scheme == "first"](
                         std::string_view text, bool is_first, WordSink next) {
    const bool has_mark = text.starts_with(' ') || text.starts_with(mark);
    std::string marked = !has_mark && (always || (first && is_first)) ? mark : "";
    for (const char byte : text) byte == ' ' ? marked += mark : marked += byte;
    next(marked, is_first);
  });
  if (value_or(step, "split", true))
    steps.push_back(splitter(finder_of(Pattern::literal(mark)), Delimiter::MergedWithNext));
}

void add_pre_tokenizer(const Json& step, std::vector<PreTokenizer>& steps) {
  using enum Delimiter;
  const std::string type = step.at("type");
  if (type == "ByteLevel") {
    add_byte_level(step, steps);
  } else if (type == "Metaspace") {
    add_metaspace(step, steps);
  } else if (type == "BertPreTokenizer" || type == "WhitespaceSplit") {
    steps.push_back(splitter(finder_of(is_white_space), Removed));
    if (type == "BertPreTokenizer") steps.push_back(splitter(finder_of(is_punctuation), Isolated));
  } else if (type == "Whitespace") {
    const Pattern words = Pattern::regex(R"([\w\u200c\u200d]+|[^\w\u200c\u200d\s]+)");
    steps.push_back(splitter(finder_of(words), Removed, /*inverts=*/true));
  } else if (type == "Punctuation") {
    steps.push_back(splitter(finder_of(is_punctuation),
                             read_delimiter(value_or<std::string>(step, "behavior", "Isolated"))));
  } else if (type == "Digits") {
    steps.push_back(splitter(finder_of(is_number_character),
                             step.at("individual_digits") ? Isolated : Contiguous));
  } else if (type == "CharDelimiterSplit") {
    const std::string delimiter = step.at("delimiter");
    steps.push_back(splitter(finder_of(Pattern::literal(delimiter)), Removed));
  } else if (type == "Split") {
    steps.push_back(splitter(finder_of(Pattern::read(step.at("pattern"))),
                             read_delimiter(step.at("behavior")), step.at("invert")));
  } else {
    refuse_part("pre-tokenizer", step);
  }
}

// NOLINTBEGIN(misc-no-recursion): the steps have a limit.
void run_steps(std::span<const PreTokenizer> steps, size_t whole_size, std::string_view text,
               bool is_first, WordSink last) {
  require_bounded_growth(whole_size, text.size());
  if (steps.empty()) return last(text, is_first);
  steps[0](text, is_first, [&](std::string_view word, bool is_first_word) {
    run_steps(steps.subspan(1), whole_size, word, is_first_word, last);
  });
}
// NOLINTEND(misc-no-recursion)

}  // namespace

PreTokenizer read_pre_tokenizer(const Json& part) {
  std::vector<PreTokenizer> steps;
  for (const Json* step : steps_of(part, "pretokenizers")) add_pre_tokenizer(*step, steps);
  return [steps = std::move(steps)](std::string_view text, bool is_first, WordSink next) {
    size_t bytes = 0;
    run_steps(steps, text.size(), text, is_first, [&](std::string_view word, bool is_first_word) {
      require_bounded_growth(text.size(), bytes += word.size());
      next(word, is_first_word);
    });
  };
}

}  // namespace torchrig::detail
