#include "torchrig/server/models/description.h"

#include "torchrig/graph/operators.h"
#include "torchrig/io/file.h"
#include "torchrig/io/json.h"

namespace torchrig::detail {
namespace {

constexpr std::string_view kTextKeys =
    "task max_length pad_id normalized labels activation prompts default_prompt stop_ids cache";

bool has_text(const Json& item, const char* key) {
  return item.is_object() && item.value(key, Json()).is_string();
}

bool has_type_and_shape(const Json& item) {
  const auto is_size = [](const Json& size) { return size.is_number_integer() && size >= -1; };
  return has_text(item, "datatype") && item.value("shape", Json()).is_array() &&
         std::ranges::all_of(item.at("shape"), is_size);
}

ServedTensor described_tensor(const Json& item, const char* name) {
  return {item.at(name), dtype_named(item.at("datatype").get<std::string>()), item.at("shape")};
}

template <typename Port>
std::vector<Port> described_ports(const std::string& key, const Json& list) {
  const auto is_tensor = [](const Json& item) {
    return item.size() == 3 && has_text(item, "name") && has_type_and_shape(item);
  };
  if (!list.is_array() || !std::ranges::all_of(list, is_tensor))
    fail(quote(key),
         R"( must be a list of such as {"name": "x", "datatype": "FP32", "shape": [-1, 8]}.)");
  std::vector<Port> ports(list.size());
  for (size_t i = 0; i < ports.size(); ++i) ports[i].served = described_tensor(list[i], "name");
  return ports;
}

std::vector<Description::StatePair> described_state(const Json& list) {
  const auto is_pair = [](const Json& item) {
    return has_text(item, "input") && has_text(item, "output") &&
           (item.size() == 2 || (item.size() == 4 && has_type_and_shape(item)));
  };
  if (!list.is_array() || !std::ranges::all_of(list, is_pair))
    fail(
        R"("state" must be a list of such as {"input": "hidden", "output": "output.1"}, each with )"
        R"(both a "datatype" and a "shape", or neither.)");
  std::vector<Description::StatePair> pairs;
  for (const Json& item : list) {
    pairs.push_back({item.at("input"), item.at("output")});
    if (item.size() == 4) pairs.back().first = described_tensor(item, "input");
  }
  return pairs;
}

void add_key(Description& all, const std::string& key, const Json& value) {
  static const std::map<std::string, bool Description::*> flags{
      {"follow_base", &Description::follows_base},
      {"pin", &Description::is_pinned},
      {"shared_state", &Description::has_shared_state},
      {"stateful", &Description::is_stateful},
      {"warm", &Description::is_kept_warm}};
  if (const auto flag = flags.find(key); flag != flags.end()) {
    if (!value.is_boolean()) fail(quote(key), " must be true or false.");
    all.*flag->second = value.get<bool>();
  } else if (has_word(kTextKeys, key)) {
    all.text[key] = value;
  } else if (key == "base") {
    if (!value.is_string() || value.get<std::string>().empty())
      fail("\"base\" must be the name of a model in the folder.");
    all.base = value;
  } else if (key == "base_version") {
    if (!value.is_number_unsigned() && (!value.is_string() || value.get<std::string>().empty()))
      fail("\"base_version\" must be the number of a version.");
    all.base_version = value.is_string() ? value.get<std::string>() : value.dump();
  } else if (key == "prefix") {
    if (!value.is_string()) fail("\"prefix\" must be the name of a module of the base.");
    all.prefix = value.get<std::string>();
  } else if (key == "max_batch") {
    if (!value.is_number_integer() || value < 1 || value > 1'000'000)
      fail("\"max_batch\" must be a whole number from 1 to 1000000.");
    all.max_batch = value.get<int64_t>();
  } else if (key == "sequence_idle_seconds") {
    if (!value.is_number() || value <= 0 || value > 1'000'000)
      fail("\"sequence_idle_seconds\" must be a number above 0, and 1000000 at most.");
    all.sequence_idle_time = Seconds(value.get<double>());
  } else if ((key == "inputs" && all.inputs) || (key == "outputs" && all.outputs) ||
             (key == "state" && !all.state.empty())) {
    fail("config.pbtxt gives the ", key, " too. Take them out of one of the files.");
  } else if (key == "inputs") {
    all.inputs = described_ports<InputPort>(key, value);
  } else if (key == "outputs") {
    all.outputs = described_ports<OutputPort>(key, value);
  } else if (key == "state") {
    all.state = described_state(value);
  } else if (key != "version") {
    fail("it has the key ", quote(key),
         ", but may have only version, max_batch, inputs, outputs, state, sequence_idle_seconds, "
         "stateful, shared_state, warm, pin, base, base_version, follow_base and prefix, and for "
         "text: ",
         kTextKeys, '.');
  }
}

}  // namespace

void Description::add_json(const std::filesystem::path& path) {
  const Json json = read_edited_json(InputFile(path));
  try {
    if (!json.is_object()) fail(R"(it must be an object, such as {"max_batch": 32}.)");
    if (json.value("version", Json(1)) != 1)
      fail("this torchrig reads only \"version\": 1. Update torchrig.");
    for (const auto& [key, value] : json.items()) add_key(*this, key, value);
    if (base.empty() && (follows_base || prefix || !base_version.empty()))
      fail("it has keys that are for a variant, but no \"base\". Add that.");
    if (has_shared_state && !(state.empty() && controls.empty()))
      fail("a model with \"shared_state\" has no sequences, and so no pairs of state. Choose one.");
  } catch (const Error& error) {
    fail_on(path, error.what());
  }
  is_kept_warm = is_kept_warm || is_pinned;
}

}  // namespace torchrig::detail
