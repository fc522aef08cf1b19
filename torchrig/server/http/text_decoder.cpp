#include <rapidjson/error/en.h>
#include <rapidjson/memorystream.h>
#include <rapidjson/reader.h>

#include "torchrig/server/http/text_bodies.h"

namespace torchrig::detail {
namespace {

// Refuses a body that would take too much memory as a Json.
// NOLINTBEGIN(*-identifier-naming): RapidJSON chooses these names.
class ValueCounter : public rapidjson::BaseReaderHandler<rapidjson::UTF8<>, ValueCounter> {
 public:
  bool Default() {
    if (++values_ > kMostValues)
      bad_request("The body is past the limit of ", format_count(kMostValues),
                  " values. Send several requests.");
    return true;
  }
  bool StartObject() { return StartArray(); }
  bool EndObject(unsigned count) { return EndArray(count); }
  bool StartArray() {
    if (++depth_ > kMostDepth)
      bad_request("The body nests past the limit of ", kMostDepth, " levels.");
    return Default();
  }
  bool EndArray(unsigned /*count*/) { return --depth_ >= 0; }

 private:
  static constexpr int64_t kMostValues = 1'100'000;
  static constexpr int kMostDepth = 16;

  int64_t values_ = 0;
  int depth_ = 0;
};
// NOLINTEND(*-identifier-naming)

Json parse_body(std::string_view text) {
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  rapidjson::MemoryStream stream(text.data(), text.size());
  ValueCounter counter;
  const rapidjson::ParseResult result =
      rapidjson::Reader().Parse<rapidjson::kParseValidateEncodingFlag>(stream, counter);
  if (!result)
    bad_request("The body is not JSON in UTF-8, at byte ", result.Offset(), ": ",
                rapidjson::GetParseError_En(result.Code()));
  Json json = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!json.is_object())
    bad_request(R"(The body must be a JSON object in UTF-8, such as {"model": "NAME", ...}.)");
  return json;
}

// The keys of a body. Each is taken out as it is read.
class Keys {
 public:
  explicit Keys(Json all) : all_(std::move(all)) {}

  Json take(const char* key) {
    known_.emplace_back(key);
    return std::exchange(all_[key], nullptr);
  }

  std::optional<std::string> text(const char* key) {
    const Json value = take(key);
    if (!value.is_null() && !value.is_string()) bad_key(key, '"', key, "\" must be a text.");
    return value.is_null() ? std::nullopt : std::optional(value.get<std::string>());
  }

  std::string needed_text(const char* key) {
    std::string value = text(key).value_or("");
    if (value.empty()) bad_key(key, "The request needs \"", key, "\" as a text that is not empty.");
    return value;
  }

  bool flag(const char* key) {
    const Json value = take(key);
    if (!value.is_null() && !value.is_boolean())
      bad_key(key, '"', key, "\" must be true or false.");
    return value == true;
  }

  std::optional<int64_t> count(const char* key) {
    const Json value = take(key);
    if (value.is_null()) return std::nullopt;
    if (!value.is_number_integer() || value.get<int64_t>() < 1)
      bad_key(key, '"', key, "\" must be a whole number from 1 on.");
    return value.get<int64_t>();
  }

  void require_no_others() const {
    for (const auto& [key, value] : all_.items()) {
      if (!value.is_null())
        bad_key(escape(key.substr(0, 400)), "The request has the key ", quote(key),
                ", but may have only ", comma_list(known_), '.');
    }
  }

 private:
  Json all_;
  std::vector<std::string> known_;
};

bool is_id_list(const Json& value) {
  return value.is_array() && !value.empty() && std::ranges::all_of(value, &Json::is_number_integer);
}

std::string moved_text(Json& value) {
  return std::move(value.get_ref<std::string&>());
}

void add_inputs(TextRequest& text, Json input) {
  const bool embeds = text.task == TextTask::Embed;
  if (!input.is_array() || input.empty() || is_id_list(input))
    input = Json::array({std::move(input)});
  for (Json& item : input) {
    if (item.is_string() && !item.get_ref<std::string&>().empty()) {
      text.add({moved_text(item)});
    } else if (embeds && is_id_list(item)) {
      text.add({.ids = item});
    } else if (!embeds && item.is_array() && item.size() == 2 &&
               std::ranges::all_of(item, &Json::is_string)) {
      text.add({moved_text(item[0]), moved_text(item[1])});
    } else {
      bad_key("input", "\"input\" must be a text, or a list of texts, ",
              embeds ? "of token ids or of lists of ids" : "or of pairs of texts",
              ", and none of them empty. It is not so at index ", text.items.size(), '.');
    }
  }
}

void add_documents(TextRequest& text, const std::string& query, Json documents) {
  text.key = "documents";
  if (!documents.is_array() || documents.empty())
    bad_key(text.key, "The request needs \"documents\" as a list that is not empty.");
  for (Json& document : documents) {
    Json& own = document.is_object() ? document["text"] : document;
    if (!own.is_string())
      bad_key(text.key, "The document at index ", text.items.size(),
              " must be a text, or an object with a \"text\".");
    text.add({query, moved_text(own)});
  }
}

}  // namespace

void decode_text_request(TextTask task, std::string_view json, TextBody& body) {
  Keys keys(parse_body(json));
  body.model = keys.needed_text("model");
  TextRequest& text = body.text;
  text.task = task;
  if (task == TextTask::Rerank) {
    const std::string query = keys.needed_text("query");
    add_documents(text, query, keys.take("documents"));
    body.top_n = keys.count("top_n").value_or(INT64_MAX);
    body.returns_documents = keys.flag("return_documents");
  } else {
    add_inputs(text, keys.take("input"));
  }
  if (task == TextTask::Embed) {
    const std::string format = keys.text("encoding_format").value_or("float");
    if (format != "float" && format != "base64")
      bad_key("encoding_format", R"("encoding_format" must be "float" or "base64".)");
    body.is_base64 = format == "base64";
    text.dimensions = keys.count("dimensions");
  }
  text.truncates = keys.flag("truncate");
  text.prompt_name = keys.text("prompt_name");
  keys.text("user");
  keys.require_no_others();
}

}  // namespace torchrig::detail
