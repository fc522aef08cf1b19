#pragma once

#include <unordered_set>

#include "torchrig/text/byte_trie.h"

namespace torchrig::detail {

/// The tokens that are found in a text as they are, before the model sees it.
class AddedTokens {
 public:
  /// `list` may be null.
  void read(const Json& list, const Vocabulary& of_model, const Normalizer& normalize);

  /// Appends the ids of those in the text, and passes what is between them to `between`. Some are
  /// looked for in the text as it came, and the others once it is normalised.
  void split(std::string_view text, bool is_first, bool is_normalized, TokenIds& ids,
             WordSink between) const;

  const Vocabulary& vocabulary() const { return vocabulary_; }
  bool is_special(const std::string& token) const { return special_.contains(token); }

 private:
  struct Token {
    int32_t id;
    bool is_whole_word;
    bool takes_space_before;
    bool takes_space_after;
  };

  Vocabulary vocabulary_;
  std::unordered_set<std::string> special_;
  std::vector<Token> tokens_;
  /// Their values are places in `tokens_`.
  ByteTrie raw_;
  ByteTrie normalized_;
};

}  // namespace torchrig::detail
