#include "torchrig/checkpoint/value_codec.h"

#include <cmath>

#include "torchrig/core/values.h"

namespace torchrig::detail {
namespace {

Json encode_dict(const Dict& dict, const std::string& path, NamedTensors& tensors) {
  const bool numbered = !dict.empty() && dict.begin()->key().isInt();
  Json object = Json::object();
  for (const auto& entry : dict) {
    const c10::IValue& key = entry.key();
    if (numbered ? !key.isInt() : !key.isString() || key.toStringRef().starts_with('$')) {
      fail("The keys of ", quote(path),
           " must all be numbers, or all be text that does not start with $.");
    }
    const std::string name = numbered ? std::to_string(key.toInt()) : key.toStringRef();
    object[name] = encode_value(entry.value(), concat(path, '.', name), tensors);
  }
  return numbered ? Json{{"$numbered", object}} : object;
}

}  // namespace

Json encode_value(const c10::IValue& value, const std::string& path, NamedTensors& tensors) {
  if (value.isNone() || (value.isTensor() && !value.toTensor().defined())) return nullptr;
  if (value.isBool()) return value.toBool();
  if (value.isInt()) return value.toInt();
  if (value.isString()) return value.toStringRef();
  if (value.isDouble()) {
    const double number = value.toDouble();
    return std::isfinite(number) ? Json(number) : Json{{"$float", concat(number)}};
  }
  if (value.isTensor()) {
    std::string name = path;
    while (tensors.contains(name)) name += '_';
    tensors.insert(name, value.toTensor());
    return {{"$tensor", name}};
  }
  if (value.isGenericDict()) return encode_dict(value.toGenericDict(), path, tensors);
  if (!value.isList() && !value.isTuple())
    fail(quote(path), " is a ", value.tagKind(), ", which cannot be saved.");
  Json array = Json::array();
  for (const c10::IValue& item : items_of(value, path)) {
    array.push_back(encode_value(item, concat(path, '.', array.size()), tensors));
  }
  return value.isTuple() ? Json{{"$tuple", array}} : array;
}

c10::IValue decode_value(const Json& json, const NamedTensors& tensors) {
  if (json.is_null()) return {};
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_integer()) return json.get<int64_t>();
  if (json.is_number()) return json.get<double>();
  if (json.is_string()) return json.get<std::string>();
  if (json.is_array()) {
    const List list = make_list();
    for (const Json& item : json) list.push_back(decode_value(item, tensors));
    return list;
  }
  if (json.contains("$tensor")) return tensors[json["$tensor"].get<std::string>()];
  if (json.contains("$float")) return std::stod(json["$float"].get<std::string>());
  if (json.contains("$tuple"))
    return c10::ivalue::Tuple::create(decode_value(json["$tuple"], tensors).toListRef().vec());
  const bool numbered = json.contains("$numbered");
  const Dict dict = make_dict();
  for (const auto& [key, item] : (numbered ? json["$numbered"] : json).items()) {
    dict.insert(numbered ? c10::IValue(int64_t{std::stoll(key)}) : c10::IValue(key),
                decode_value(item, tensors));
  }
  return dict;
}

}  // namespace torchrig::detail
