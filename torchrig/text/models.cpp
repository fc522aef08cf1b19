// Which kind of model a file has, and the two that only look words up.

#include <algorithm>

#include "torchrig/text/byte_trie.h"
#include "torchrig/text/unicode.h"

namespace torchrig::detail {
namespace {

int32_t unknown_id(const Json& model, const Vocabulary& vocabulary) {
  const std::string token = model.at("unk_token");
  if (vocabulary.id_of(token) == kNoToken)
    fail("its unk_token ", quote(token), " is not in its vocabulary. Get a fresh copy of it.");
  return vocabulary.id_of(token);
}

// Takes the longest piece again and again. A word that it cannot finish is unknown as a whole.
class WordPieces {
 public:
  WordPieces(const Json& model, const Vocabulary& vocabulary)
      : unknown_(unknown_id(model, vocabulary)),
        most_characters_(model.at("max_input_chars_per_word")) {
    const std::string prefix = model.at("continuing_subword_prefix");
    for (const auto& [token, id] : vocabulary.ids()) {
      first_.add(token, id);
      if (token.starts_with(prefix)) later_.add(token.substr(prefix.size()), id);
    }
  }

  void operator()(std::string_view word, TokenIds& ids) const {
    if (std::ssize(word) - std::ranges::count_if(word, continues_character) > most_characters_)
      return ids.push_back(unknown_);
    for (const size_t before = ids.size(); !word.empty();) {
      const auto [size, id] = (ids.size() == before ? first_ : later_).longest_start(word);
      if (size == 0) {
        ids.resize(before);
        return ids.push_back(unknown_);
      }
      ids.push_back(id);
      word.remove_prefix(size);
    }
  }

 private:
  int32_t unknown_;
  int64_t most_characters_;
  ByteTrie first_;
  ByteTrie later_;
};

// Old files do not say.
std::string type_of_model(const Json& model) {
  if (model.contains("type")) return model.at("type");
  if (model.contains("merges")) return "BPE";
  if (model.at("vocab").is_array()) return "Unigram";
  return model.contains("continuing_subword_prefix") ? "WordPiece" : "WordLevel";
}

}  // namespace

Speller read_model(const Json& model, Vocabulary& vocabulary) {
  const std::string type = type_of_model(model);
  if (type == "Unigram") return read_unigram(model, vocabulary);
  if (type != "BPE" && type != "WordPiece" && type != "WordLevel") refuse_part("model", model);
  for (const auto& [token, id] : model.at("vocab").get_ref<const Json::object_t&>())
    vocabulary.add(token, read_token_id(id));
  if (type == "BPE") return read_byte_pairs(model, vocabulary);
  if (type == "WordPiece") return WordPieces(model, vocabulary);
  return
      [&vocabulary, unknown = unknown_id(model, vocabulary)](std::string_view word, TokenIds& ids) {
        const int32_t id = vocabulary.id_of(word);
        ids.push_back(id != kNoToken ? id : unknown);
      };
}

}  // namespace torchrig::detail
