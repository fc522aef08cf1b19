#include "torchrig/text/added_tokens.h"

#include "torchrig/text/pattern.h"
#include "torchrig/text/unicode.h"

namespace torchrig::detail {
namespace {

bool is_in_words(char32_t code) {
  static const Pattern word = Pattern::regex(R"([\w\u200c\u200d])");
  std::string character;
  append_character(character, code);
  return word.replaced(character, "").empty();
}

bool touches_word(std::string_view text, size_t start, size_t end) {
  return (start > 0 && is_in_words(last_character(text.substr(0, start)))) ||
         (end < text.size() && is_in_words(first_character(text.substr(end))));
}

}  // namespace

// The package numbers them itself, whatever ids the file has.
void AddedTokens::read(const Json& list, const Vocabulary& of_model, const Normalizer& normalize) {
  int32_t next_id = of_model.count();
  for (const Json& each : list) {
    const std::string content = each.at("content");
    if (content.empty()) continue;
    int32_t id = std::max(vocabulary_.id_of(content), of_model.id_of(content));
    if (id == kNoToken) id = next_id++;
    const bool is_normalized = each.at("normalized");
    const std::string form = is_normalized ? normalize(content) : content;
    (is_normalized ? normalized_ : raw_).add(form, static_cast<int32_t>(tokens_.size()));
    tokens_.emplace_back(id, each.at("single_word"), each.at("lstrip"), each.at("rstrip"));
    vocabulary_.add(content, id, form);
    if (each.at("special")) special_.insert(content);
  }
}

void AddedTokens::split(std::string_view text, bool is_first, bool is_normalized, TokenIds& ids,
                        WordSink between) const {
  const ByteTrie& trie = is_normalized ? normalized_ : raw_;
  size_t done = 0;
  for (size_t at = 0; at < text.size();) {
    const auto [size, place] = trie.longest_start(text.substr(at));
    const size_t start = std::exchange(at, at + std::max<size_t>(size, 1));
    if (size == 0) continue;
    const Token& token = tokens_[place];
    if (token.is_whole_word && touches_word(text, start, at)) continue;
    std::string_view before = start > done ? text.substr(done, start - done) : "";
    if (token.takes_space_before) before = without_trailing_space(before);
    if (!before.empty()) between(before, is_first && done == 0);
    ids.push_back(token.id);
    done = token.takes_space_after
               ? text.size() - without_leading_space(text.substr(std::max(at, done))).size()
               : at;
  }
  if (done < text.size()) between(text.substr(done), is_first && done == 0);
}

}  // namespace torchrig::detail
