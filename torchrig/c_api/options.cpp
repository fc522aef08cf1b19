#include "torchrig/c_api/options.h"

#include "torchrig/c_api/boundary.h"
#include "torchrig/core/accelerator.h"

namespace torchrig::c_api {
namespace {

using detail::Json;

bool is_amount(const Json& value) {
  return value.is_number() && value.get<double>() >= 0;
}

}  // namespace

Options::Options(const char* text) {
  if (text == nullptr || *text == '\0') return;
  given_ = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!given_.is_object())
    fail("`options` is ", quote(text), R"(. Give a JSON object, such as {"name": 0.5}, or null.)");
}

const Json* Options::find(const char* key, const char* expected, bool (*fits)(const Json&)) {
  known_.emplace_back(key);
  const auto found = given_.find(key);
  if (found == given_.end()) return nullptr;
  if (!fits(*found)) fail("The option ", quote(key), " must be ", expected, '.');
  return &*found;
}

void Options::read(const char* key, bool& value) {
  const auto fits = [](const Json& json) { return json.is_boolean(); };
  if (const Json* found = find(key, "true or false", fits)) value = *found;
}

void Options::read(const char* key, int& value) {
  const auto fits = [](const Json& json) {
    return json.is_number_unsigned() && json.get<uint64_t>() <= INT32_MAX;
  };
  if (const Json* found = find(key, "a whole number from 0", fits)) value = *found;
}

void Options::read(const char* key, double& value) {
  if (const Json* found = find(key, "a number from 0", &is_amount)) value = *found;
}

void Options::read(const char* key, std::tuple<double, double>& value) {
  const auto fits = [](const Json& json) {
    return json.is_array() && json.size() == 2 && is_amount(json[0]) && is_amount(json[1]);
  };
  if (const Json* found = find(key, "two numbers, such as [0.9, 0.999]", fits))
    value = {(*found)[0].get<double>(), (*found)[1].get<double>()};
}

void Options::read(const char* key, std::string& value) {
  const auto fits = [](const Json& json) { return json.is_string(); };
  if (const Json* found = find(key, "a string", fits)) value = found->get<std::string>();
}

void Options::read(const char* key, std::optional<c10::Device>& value) {
  std::string name;
  read(key, name);
  if (name.empty()) return;
  const c10::Device device(name);
  if (!device.is_cpu() && (device.type() != at::accelerator::getAccelerator() ||
                           std::max<int>(device.index(), 0) >= detail::accelerator_count()))
    fail("This host has no device ", quote(name), ". `torchrig doctor` lists its devices.");
  value = device;
}

void Options::require_no_others() const {
  for (const auto& item : given_.items()) {
    if (std::ranges::find(known_, item.key()) == known_.end())
      fail("There is no option ", quote(item.key()), ". Use ", detail::comma_list(known_), '.');
  }
}

}  // namespace torchrig::c_api
