#include "torchrig/server/description.h"

#include "torchrig/io/file.h"
#include "torchrig/server/protocol.h"

namespace torchrig::detail {
namespace {

std::vector<ServedTensor> described_tensors(const std::string& key, const Json& list) {
  const auto is_size = [](const Json& size) { return size.is_number_integer() && size >= -1; };
  const auto is_tensor = [&](const Json& item) {
    return item.is_object() && item.size() == 3 && item.value("name", Json()).is_string() &&
           item.value("datatype", Json()).is_string() && item.value("shape", Json()).is_array() &&
           std::ranges::all_of(item.at("shape"), is_size);
  };
  if (!list.is_array() || !std::ranges::all_of(list, is_tensor))
    fail(quote(key),
         R"( must be a list of such as {"name": "x", "datatype": "FP32", "shape": [-1, 8]}.)");
  std::vector<ServedTensor> tensors;
  for (const Json& item : list) {
    const at::ScalarType dtype = dtype_named(item.at("datatype").get<std::string>());
    tensors.emplace_back(item.at("name").get<std::string>(), dtype,
                         item.at("shape").get<std::vector<int64_t>>());
  }
  return tensors;
}

}  // namespace

Description Description::read(const std::filesystem::path& path) {
  const Json json = read_edited_json(InputFile(path));
  Description description;
  try {
    if (!json.is_object()) fail(R"(it must be an object, such as {"max_batch": 32}.)");
    if (json.value("version", Json(1)) != 1)
      fail("this torchrig reads only \"version\": 1. Update torchrig.");
    for (const auto& [key, value] : json.items()) {
      if (key == "max_batch") {
        if (!value.is_number_integer() || value < 1 || value > 1'000'000)
          fail("\"max_batch\" must be a whole number from 1 to 1000000.");
        description.max_batch = value.get<int64_t>();
      } else if (key == "stateful" || key == "shared_state") {
        if (!value.is_boolean()) fail(quote(key), " must be true or false.");
        (key == "stateful" ? description.is_stateful : description.has_shared_state) =
            value.get<bool>();
      } else if (key == "inputs" || key == "outputs") {
        (key == "inputs" ? description.inputs : description.outputs) =
            described_tensors(key, value);
      } else if (key != "version") {
        fail("it has the key ", quote(key),
             ", but may have only version, max_batch, stateful, shared_state, inputs and outputs.");
      }
    }
  } catch (const Error& error) {
    fail_on(path, error.what());
  }
  return description;
}

}  // namespace torchrig::detail
