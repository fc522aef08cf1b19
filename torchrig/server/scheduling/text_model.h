#pragma once

#include <map>

#include "torchrig/server/scheduling/status.h"
#include "torchrig/text/tokenizer.h"

namespace torchrig::detail {

enum class TextTask : uint8_t { Embed, Rerank, Classify, Generate };
/// As a description has them.
inline constexpr std::array<std::string_view, 4> kTextTaskNames{"embed", "rerank", "classify",
                                                                "generate"};

/// How a model takes text, and what its outputs mean.
struct TextModel {
  enum class Activation : uint8_t { None, Sigmoid, Softmax };

  Tokenizer tokenizer;
  TextTask task = TextTask::Embed;
  int64_t max_length = 0;
  /// Some of input_ids, attention_mask and token_type_ids.
  std::vector<std::string> inputs = {};
  /// If texts of different lengths may be in one call.
  std::optional<int64_t> pad_id = {};
  /// The most places that such a call may have for each real token.
  double most_padding = 1;
  /// How many numbers it gives for a text, unless it generates.
  int64_t width = 0;
  bool is_normalized = false;
  std::vector<std::string> labels = {};
  Activation activation = Activation::None;
  std::map<std::string, std::string> prompts = {};
  /// The text itself.
  std::string default_prompt = {};
};

/// What a client asks of such a model.
struct TextRequest {
  static constexpr size_t kMostTexts = 2048;
  static constexpr size_t kMostBytesOfOne = 1 << 20;
  static constexpr size_t kMostBytes = 16 << 20;

  struct Item {
    std::string text = {};
    std::optional<std::string> second = {};
    /// If not empty, they stand for the text.
    std::vector<int64_t> ids = {};
  };

  /// Throws a StatusError past the limits.
  void add(Item item);

  /// Empty for any.
  std::optional<TextTask> task = {};
  /// The request's name for the items.
  const char* key = "input";
  std::vector<Item> items = {};
  size_t bytes = 0;
  bool truncates = false;
  std::optional<std::string> prompt_name = {};
  std::optional<int64_t> dimensions = {};

  // These are set before its answer.
  std::shared_ptr<const TextModel> model = {};
  int64_t tokens = 0;
};

inline void TextRequest::add(Item item) {
  const size_t second = item.second ? item.second->size() : 0;
  bytes += item.text.size() + second;
  if (items.size() == kMostTexts || bytes > kMostBytes)
    bad_key(key, "The request is past the limit of ", kMostTexts, " texts and ",
            format_bytes(kMostBytes), " in all. Send them in several requests.");
  if (std::max(item.text.size(), second) > kMostBytesOfOne)
    bad_key(key, "The text at index ", items.size(), " is past the limit of ",
            format_bytes(kMostBytesOfOne), ". Cut it into parts.");
  items.push_back(std::move(item));
}

}  // namespace torchrig::detail
