#include "torchrig/server/http/text_tensors.h"

#include <cstring>

#include <rapidjson/memorystream.h>
#include <rapidjson/reader.h>

namespace torchrig::detail {
namespace {

// NOLINTBEGIN(*-identifier-naming): RapidJSON chooses these names.
struct TextCollector : rapidjson::BaseReaderHandler<rapidjson::UTF8<>, TextCollector> {
  static bool Default() { return false; }
  static bool StartArray() { return true; }
  static bool EndArray(unsigned /*count*/) { return true; }
  bool String(const char* text, unsigned size, bool /*copy*/) {
    texts.emplace_back(text, size);
    return true;
  }

  std::vector<std::string> texts;
};
// NOLINTEND(*-identifier-naming)

}  // namespace

std::vector<std::string> texts_in_json(std::string_view json, const std::string& owner) {
  rapidjson::MemoryStream stream(json.data(), json.size());
  TextCollector collector;
  if (!rapidjson::Reader().Parse<rapidjson::kParseStopWhenDoneFlag>(stream, collector))
    bad_request(owner, " is BYTES, so its data must be texts.");
  return std::move(collector.texts);
}

std::vector<std::string> texts_in_binary(std::string_view bytes, size_t count,
                                         const std::string& owner) {
  std::vector<std::string> texts;
  for (uint32_t size = 0; texts.size() < count && bytes.size() >= sizeof size;) {
    std::memcpy(&size, bytes.data(), sizeof size);
    if (size > bytes.size() - sizeof size) break;
    texts.emplace_back(bytes.substr(sizeof size, size));
    bytes.remove_prefix(sizeof size + size);
  }
  if (texts.size() < count || !bytes.empty())
    bad_request(owner, " is BYTES, so its binary data must be ", count,
                " texts, each after its length in four bytes.");
  return texts;
}

std::shared_ptr<TextRequest> text_request_of(TextsByName inputs) {
  std::ranges::sort(inputs, {}, &TextsByName::value_type::first);
  const bool has_pairs = inputs.size() == 2 && inputs[1].first == "text_pair" &&
                         inputs[1].second.size() == inputs[0].second.size();
  if (inputs[0].first != "text" || (inputs.size() > 1 && !has_pairs))
    bad_request(
        R"(Only the inputs "text" and "text_pair" can be BYTES, with as many texts in each.)");
  auto request = std::make_shared<TextRequest>();
  for (size_t i = 0; i < inputs[0].second.size(); ++i) {
    request->add({std::move(inputs[0].second[i]),
                  has_pairs ? std::optional(std::move(inputs[1].second[i])) : std::nullopt});
  }
  return request;
}

}  // namespace torchrig::detail
