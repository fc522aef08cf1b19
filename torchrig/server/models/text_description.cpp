#include "torchrig/server/models/text_description.h"

#include <algorithm>

#include "torchrig/graph/operators.h"

namespace torchrig::detail {
namespace {

// Null if it is left out.
Json text_key(const Json& keys, const char* key, bool (*is_right)(const Json&),
              const char* expected) {
  Json value = keys.value(key, Json());
  if (!value.is_null() && !is_right(value)) fail('"', key, "\" must be ", expected, '.');
  return value;
}

bool is_count(const Json& value) {
  return value.is_number_unsigned() && value.get<uint64_t>() <= INT32_MAX;
}

bool has_only_texts(const Json& value) {
  return std::ranges::all_of(value, &Json::is_string);
}

template <typename Choice>
Choice choice_of(const Json& value, const char* key, std::span<const std::string_view> names) {
  const auto found = std::ranges::find(names, value.is_string() ? value.get<std::string>() : "");
  if (found == names.end())
    fail('"', key, "\" must be one of ", comma_list({names.begin(), names.end()}), '.');
  return static_cast<Choice>(found - names.begin());
}

void add_ports(TextModel& text, const ServedMethod& method) {
  for (const InputPort& port : method.binding.inputs) {
    const std::string& name = text.inputs.emplace_back(port.served.name);
    if (!has_word("input_ids attention_mask token_type_ids", name) ||
        port.source != InputPort::Source::Client ||
        (port.has_type && (port.served.dtype != at::kLong || port.served.shape.size() != 2)))
      fail("it has a \"task\", but the model's input ", quote(name),
           " is none of input_ids, attention_mask and token_type_ids, as INT64 [-1, -1]. Export it "
           "with `torchrig export`.");
  }
  if (std::ranges::count(text.inputs, "input_ids") == 0)
    fail("it has a \"task\", but the model has no input_ids. Export it with that name.");
  if (text.task == TextTask::Generate) return;
  if (method.outputs.empty() || method.outputs[0].shape.size() != 2 ||
      method.outputs[0].shape[1] < 1 || !at::isFloatingType(method.outputs[0].dtype))
    fail(
        "its \"task\" needs a first output with a row of numbers for each text. Export the model "
        "with its pooling or its head.");
  text.width = method.outputs[0].shape[1];
  if (text.task == TextTask::Rerank && text.width != 1)
    fail("its task is to rerank, but the model gives ", text.width,
         R"( numbers for a pair. Put "task": "classify" there.)");
}

void add_labels(TextModel& text, const Json& keys) {
  constexpr std::array<std::string_view, 3> kActivations{"none", "sigmoid", "softmax"};
  text.activation = choice_of<TextModel::Activation>(
      keys.value("activation", Json(text.width > 1 ? "softmax" : "sigmoid")), "activation",
      kActivations);
  if (text.activation == TextModel::Activation::Softmax && text.width == 1)
    fail(R"(the softmax of its only output would always be 1. Put "activation": "sigmoid" there.)");
  const Json labels = text_key(
      keys, "labels", [](const Json& value) { return value.is_array() && has_only_texts(value); },
      "a list of texts");
  if (text.task != TextTask::Classify) return;
  if (std::cmp_not_equal(labels.size(), text.width))
    fail("the model has ", text.width, " outputs, but ", labels.size(),
         " \"labels\". List one for each.");
  text.labels = labels;
}

void add_prompts(TextModel& text, const Json& keys) {
  const Json prompts = text_key(
      keys, "prompts", [](const Json& value) { return value.is_object() && has_only_texts(value); },
      R"(such as {"query": "query: "})");
  if (!prompts.is_null()) text.prompts = prompts;
  const Json usual = keys.value("default_prompt", Json());
  if (usual.is_null()) return;
  if (!usual.is_string() || !text.prompts.contains(usual))
    fail(R"("default_prompt" must be the name of one of its "prompts".)");
  text.default_prompt = text.prompts.at(usual);
}

void add_padding(TextModel& text, const Json& keys, const ServedMethod& method,
                 bool skips_padding) {
  const Json pad_id = text_key(keys, "pad_id", is_count, "a token's id");
  const bool has_fixed_outputs = std::ranges::all_of(method.outputs, [](const ServedTensor& each) {
    return std::ranges::count(each.shape, -1) == 1;
  });
  if (pad_id.is_null() || text.task == TextTask::Generate || !has_fixed_outputs) return;
  text.pad_id = pad_id.get<int64_t>();
  text.most_padding = skips_padding ? 3 : 1.25;
}

}  // namespace

std::shared_ptr<const TextModel> describe_text(const Json& keys, const Tokenizer& tokenizer,
                                               const ServedMethod& method, bool skips_padding) {
  TextModel text{tokenizer,
                 choice_of<TextTask>(keys.value("task", Json()), "task", kTextTaskNames)};
  const Json length = keys.value("max_length", Json());
  if (!is_count(length) || length == 0)
    fail(R"(a model with a "task" needs a "max_length", as a number of tokens.)");
  text.max_length = length;
  text.is_normalized = text_key(
                           keys, "normalized", [](const Json& value) { return value.is_boolean(); },
                           "true or false") == true;
  add_ports(text, method);
  add_labels(text, keys);
  add_prompts(text, keys);
  add_padding(text, keys, method, skips_padding);
  return std::make_shared<TextModel>(std::move(text));
}

}  // namespace torchrig::detail
