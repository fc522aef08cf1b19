#include "torchrig/text/tokenizer.h"

#include "torchrig/io/file.h"
#include "torchrig/text/added_tokens.h"
#include "torchrig/text/framing.h"
#include "torchrig/text/pattern.h"

namespace torchrig {

using detail::Json;
using detail::TokenIds;

struct Tokenizer::Parts {
  explicit Parts(const Json& json) {
    static const Json none;
    const auto part = [&](const char* key) -> const Json& {
      return json.contains(key) ? json.at(key) : none;
    };
    if (!json.contains("model"))
      detail::fail(
          "it has no \"model\", so it is no tokenizer.json. transformers writes one with "
          "save_pretrained().");
    if (json.value("version", Json("1.0")) != "1.0")
      detail::fail("this torchrig reads only \"version\": \"1.0\". Update torchrig.");
    normalize = detail::read_normalizer(part("normalizer"));
    cut = detail::read_pre_tokenizer(part("pre_tokenizer"));
    spell = detail::read_model(part("model"), vocabulary);
    added.read(part("added_tokens"), vocabulary, normalize);
    framing.read(part("post_processor"));
    decode = detail::read_decoder(part("decoder"));
    pad_id =
        part("padding").is_null()
            ? std::max({0, added.vocabulary().id_of("[PAD]"), added.vocabulary().id_of("<pad>")})
            : detail::read_token_id(part("padding").at("pad_id"));
  }

  TokenIds ids_of(std::string_view text) const {
    std::string_view rest = text;
    while (detail::take_character(rest)) {
    }
    if (!rest.empty())
      detail::fail("The text is not UTF-8 at byte ", text.size() - rest.size(), ": ",
                   detail::quote(rest.substr(0, 8)), ". Convert it to UTF-8.");
    TokenIds ids;
    const auto add_words = [&](std::string_view part, bool is_first) {
      cut(part, is_first, [&](std::string_view word, bool /*is_first*/) { spell(word, ids); });
    };
    added.split(text, true, /*is_normalized=*/false, ids, [&](std::string_view raw, bool is_first) {
      added.split(normalize(std::string(raw)), is_first, /*is_normalized=*/true, ids, add_words);
    });
    return ids;
  }

  const std::string* token_of(int64_t id) const {
    const std::string* token = added.vocabulary().token_of(id);
    return token != nullptr ? token : vocabulary.token_of(id);
  }

  detail::Vocabulary vocabulary;
  detail::AddedTokens added;
  detail::Normalizer normalize;
  detail::PreTokenizer cut;
  detail::Speller spell;
  detail::Framing framing;
  detail::Decoder decode;
  int64_t pad_id = 0;
};

Tokenizer::Tokenizer(const std::filesystem::path& path) {
  std::error_code ignored;
  const detail::InputFile file(is_directory(path, ignored) ? path / "tokenizer.json" : path);
  const Json json = detail::read_edited_json(file);
  try {
    parts_ = std::make_shared<Parts>(json);
  } catch (const Error& error) {
    detail::fail_on(file.path(), error.what());
  } catch (const Json::exception& error) {
    detail::fail_on(file.path(), "it is not as a tokenizer.json must be: ",
                    detail::escape(std::string_view(error.what()).substr(0, 200)),
                    ". Get a fresh copy of it.");
  }
}

Encoding detail::encode_texts(const Tokenizer& tokenizer, std::string_view first,
                              std::optional<std::string_view> second,
                              const EncodeOptions& options) {
  std::vector<TokenIds> texts;
  texts.push_back(tokenizer.parts_->ids_of(first));
  if (second) texts.push_back(tokenizer.parts_->ids_of(*second));
  return tokenizer.parts_->framing.frame(std::move(texts), options);
}

std::vector<int64_t> Tokenizer::encode(std::string_view text, const EncodeOptions& options) const {
  return detail::encode_texts(*this, text, {}, options).ids;
}

std::vector<int64_t> Tokenizer::encode_file(const std::filesystem::path& path,
                                            const EncodeOptions& options) const {
  const std::string text = detail::read_edited_text(detail::InputFile(path));
  return encode(detail::Pattern::regex(R"(\r\n?)").replaced(text, "\n"), options);
}

Encoding Tokenizer::encode_pair(std::string_view first, std::string_view second,
                                const EncodeOptions& options) const {
  return detail::encode_texts(*this, first, second, options);
}

TokenBatch Tokenizer::encode_batch(const std::vector<std::string>& texts,
                                   const EncodeOptions& options) const {
  std::vector<Encoding> rows;
  rows.reserve(texts.size());
  for (const std::string& text : texts)
    rows.push_back(detail::encode_texts(*this, text, {}, options));
  return detail::padded_batch(rows, options, parts_->pad_id);
}

TokenBatch Tokenizer::encode_pairs(const std::vector<std::pair<std::string, std::string>>& pairs,
                                   const EncodeOptions& options) const {
  std::vector<Encoding> rows;
  rows.reserve(pairs.size());
  for (const auto& [first, second] : pairs) rows.push_back(encode_pair(first, second, options));
  return detail::padded_batch(rows, options, parts_->pad_id);
}

std::string Tokenizer::decode(std::span<const int64_t> ids, bool skip_special_tokens) const {
  std::vector<std::string> tokens;
  for (const int64_t id : ids) {
    const std::string* token = parts_->token_of(id);
    if (token != nullptr && !(skip_special_tokens && parts_->added.is_special(*token)))
      tokens.push_back(*token);
  }
  return parts_->decode(std::move(tokens));
}

std::optional<int64_t> Tokenizer::id_of(std::string_view token) const {
  const int32_t id =
      std::max(parts_->added.vocabulary().id_of(token), parts_->vocabulary.id_of(token));
  return id != detail::kNoToken ? std::optional<int64_t>(id) : std::nullopt;
}

std::optional<std::string> Tokenizer::token_of(int64_t id) const {
  const std::string* token = parts_->token_of(id);
  return token != nullptr ? std::optional(*token) : std::nullopt;
}

int64_t Tokenizer::size() const {
  return std::max(parts_->vocabulary.end_id(), parts_->added.vocabulary().end_id());
}

}  // namespace torchrig
