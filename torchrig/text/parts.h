#pragma once

// The steps of a tokenizer, each made from its part of a tokenizer.json. A text is cut at its added
// tokens. What is between them is normalised, cut into words, and spelled in the vocabulary.
// All text is valid UTF-8. The readers throw Error or Json::exception.

#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <c10/util/FunctionRef.h>
#include <c10/util/flat_hash_map.h>

#include "torchrig/core/scope.h"
#include "torchrig/core/text.h"
#include "torchrig/io/json.h"

namespace torchrig::detail {

using TokenIds = std::vector<int64_t>;
constexpr int32_t kNoToken = -1;

class Vocabulary : Immovable {
 public:
  /// `form` is what token_of() gives, if that is not the token.
  void add(std::string token, int32_t id, std::optional<std::string> form = {});
  int32_t id_of(std::string_view token) const {
    const auto found = ids_.find(token);
    return found != ids_.end() ? found->second : kNoToken;
  }
  /// Null if there is none.
  const std::string* token_of(int64_t id) const;
  const auto& ids() const { return ids_; }
  /// How many were added.
  int32_t count() const { return count_; }
  int64_t end_id() const { return end_id_; }

 private:
  std::deque<std::string> storage_;
  ska::flat_hash_map<std::string_view, int32_t> ids_;
  ska::flat_hash_map<int64_t, const std::string*> tokens_;
  int32_t count_ = 0;
  int64_t end_id_ = 0;
};

using Normalizer = std::function<std::string(std::string text)>;
/// `is_first` says that it starts the whole text.
using WordSink = c10::function_ref<void(std::string_view word, bool is_first)>;
/// Neither its text nor any of its words is empty.
using PreTokenizer = std::function<void(std::string_view text, bool is_first, WordSink next)>;
/// Appends the word's ids.
using Speller = std::function<void(std::string_view word, TokenIds& ids)>;
using Decoder = std::function<std::string(std::vector<std::string> tokens)>;

// The part may be null for these three.
Normalizer read_normalizer(const Json& part);
PreTokenizer read_pre_tokenizer(const Json& part);
Decoder read_decoder(const Json& part);

/// SentencePiece's map of characters.
Normalizer read_precompiled(const Json& part);

// These fill the vocabulary, which must outlive the result.
Speller read_model(const Json& model, Vocabulary& vocabulary);
Speller read_byte_pairs(const Json& model, const Vocabulary& vocabulary);
Speller read_unigram(const Json& model, Vocabulary& vocabulary);

/// The steps of a part, with each "Sequence" replaced by its list under `key`.
std::vector<const Json*> steps_of(const Json& part, const char* key);
[[noreturn]] void refuse_part(const char* kind, const Json& step);
int32_t read_token_id(const Json& value);
/// Also for a key whose value is null.
template <typename Value>
Value value_or(const Json& object, const char* key, const Value& usual) {
  const auto found = object.find(key);
  return found == object.end() || found->is_null() ? usual : found->get<Value>();
}

/// Steps that repeat each other could make a short text fill the memory.
void require_bounded_growth(size_t before, size_t after);

/// "<0x0A>"
std::string byte_token(unsigned char byte);
/// Byte-level BPE writes each byte as a printable character.
char32_t character_for_byte(unsigned char byte);

}  // namespace torchrig::detail
