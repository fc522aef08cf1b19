#include "torchrig/checkpoint/value_codec.h"

#include <cmath>

#include <ATen/ATen.h>

#include "torchrig/core/sparse.h"
#include "torchrig/core/tensors.h"
#include "torchrig/core/values.h"
#include "torchrig/io/checksum.h"
#include "torchrig/io/stored_tensor.h"

namespace torchrig::detail {
namespace {

// From this many numbers or bytes on, a list or a text goes into a tensor.
constexpr size_t kLeastPackedNumbers = 64;
constexpr size_t kLeastPackedText = 4096;

// Undefined unless the items are many, and all of the kind of number that `is_one` asks for.
template <typename Number>
at::Tensor pack_numbers(c10::ArrayRef<c10::IValue> items, bool (c10::IValue::*is_one)() const) {
  if (items.size() < kLeastPackedNumbers || !std::ranges::all_of(items, is_one)) return {};
  at::Tensor packed = at::empty({std::ssize(items)}, c10::CppTypeToScalarType<Number>::value);
  std::ranges::transform(items, packed.data_ptr<Number>(),
                         [](const c10::IValue& item) { return item.to<Number>(); });
  return packed;
}

template <typename Number>
List unpack_numbers(const at::Tensor& packed) {
  const List list = make_list();
  list.reserve(packed.numel());
  for (const Number number : std::span(packed.const_data_ptr<Number>(), packed.numel()))
    list.push_back(number);
  return list;
}

class Encoder {
 public:
  Encoder(NamedTensors& tensors, KeyOrder order, OwnShards* shards)
      : tensors_(tensors), order_(order), shards_(shards) {}

  Json encode(const c10::IValue& value, const std::string& path) {
    if (value.isNone() || (value.isTensor() && !value.toTensor().defined())) return nullptr;
    if (value.isBool()) return value.toBool();
    if (value.isInt()) return value.toInt();
    if (value.isString()) return encode_text(value.toStringRef(), path);
    if (value.isDouble()) return encode_number(value.toDouble());
    if (value.isTensor()) return encode_tensor(value.toTensor(), path);
    if (value.isGenericDict()) return encode_dict(value.toGenericDict(), path);
    if (value.isTuple()) return {{"$tuple", encode_list(value.toTupleRef().elements(), path)}};
    if (!value.isList()) fail(quote(path), " is a ", value.tagKind(), ", which cannot be saved.");
    return encode_list(value.toListRef(), path);
  }

 private:
  std::string add(const at::Tensor& tensor, std::string name) {
    require_saveable(tensor, quote(name));
    while (tensors_.contains(name)) name += '_';
    tensors_.insert(name, tensor);
    return name;
  }

  Json encode_text(const std::string& text, const std::string& path) {
    if (text.size() < kLeastPackedText && is_utf8(text)) return text;
    const at::Tensor bytes = at::empty({std::ssize(text)}, at::kByte);
    std::ranges::copy(text, static_cast<char*>(bytes.data_ptr()));
    return {{"$text", add(bytes, path)}};
  }

  Json encode_tensor(const at::Tensor& tensor, const std::string& path) {
    if (Json sharded = shards_ != nullptr ? shards_->encode(tensor, path) : Json();
        !sharded.is_null())
      return sharded;
    if (!has_sparse_layout(tensor)) return {{"$tensor", add(tensor, path)}};
    Json names = Json::array();
    for (const at::Tensor& part : sparse_parts(tensor))
      names.push_back(add(part, concat(path, '.', names.size())));
    return {{"$sparse", names},
            {"layout", sparse_layout_name(tensor.layout())},
            {"shape", tensor.sizes().vec()},
            {"coalesced", tensor.is_sparse() && tensor.is_coalesced()}};
  }

  Json encode_list(c10::ArrayRef<c10::IValue> items, const std::string& path) {
    for (const at::Tensor& packed : {pack_numbers<double>(items, &c10::IValue::isDouble),
                                     pack_numbers<int64_t>(items, &c10::IValue::isInt),
                                     pack_numbers<bool>(items, &c10::IValue::isBool)}) {
      if (packed.defined()) return {{"$list", add(packed, path)}};
    }
    Json array = Json::array();
    for (const c10::IValue& item : items)
      array.push_back(encode(item, concat(path, '.', array.size())));
    return array;
  }

  Json encode_dict(const Dict& dict, const std::string& path) {
    const bool numbered = !dict.empty() && dict.begin()->key().isInt();
    Json object = Json::object();
    std::vector<std::string> names;
    for (const auto& entry : dict) {
      const c10::IValue& key = entry.key();
      if (numbered ? !key.isInt()
                   : !key.isString() || key.toStringRef().starts_with('$') ||
                         !is_utf8(key.toStringRef())) {
        fail("The keys of ", quote(path),
             " must all be numbers, or all be UTF-8 text that does not start with $.");
      }
      const std::string& name =
          names.emplace_back(numbered ? std::to_string(key.toInt()) : key.toStringRef());
      object[name] = encode(entry.value(), concat(path, '.', name));
    }
    if (order_ == KeyOrder::kKept && !std::ranges::is_sorted(names)) object["$order"] = names;
    return numbered ? Json{{"$numbered", object}} : object;
  }

  NamedTensors& tensors_;
  KeyOrder order_;
  OwnShards* shards_;
};

at::Tensor decode_sparse(const Json& json, const NamedTensors& tensors) {
  std::vector<at::Tensor> parts;
  for (const Json& name : json["$sparse"]) parts.push_back(tensors[name.get<std::string>()]);
  if (const auto layout = sparse_layout_named(json.at("layout").get<std::string>())) {
    return from_sparse_parts(parts, json.at("shape").get<std::vector<int64_t>>(), *layout,
                             json.at("coalesced").get<bool>());
  }
  fail("The sparse layout ", escape(json.at("layout").dump()), " is unknown. Upgrade torchrig.");
}

Dict decode_dict(const Json& object, bool numbered, const NamedTensors& tensors,
                 SavedShards* shards) {
  const Dict dict = make_dict();
  const auto add = [&](const std::string& key) {
    dict.insert(numbered ? c10::IValue(int64_t{std::stoll(key)}) : c10::IValue(key),
                decode_value(object.at(key), tensors, shards));
  };
  if (object.contains("$order")) {
    for (const Json& key : object["$order"]) add(key.get<std::string>());
  } else {
    for (const auto& entry : object.items()) add(entry.key());
  }
  return dict;
}

}  // namespace

Json encode_number(double number) {
  return std::isfinite(number) ? Json(number) : Json{{"$float", concat(number)}};
}

double decode_number(const Json& json) {
  return json.is_number() ? json.get<double>()
                          : std::strtod(json.at("$float").get<std::string>().c_str(), nullptr);
}

Json encode_value(const c10::IValue& value, const std::string& path, NamedTensors& tensors,
                  KeyOrder order, OwnShards* shards) {
  return Encoder(tensors, order, shards).encode(value, path);
}

c10::IValue decode_value(const Json& json, const NamedTensors& tensors, SavedShards* shards) {
  if (json.is_null()) return {};
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_integer()) return json.get<int64_t>();
  if (json.is_number() || json.contains("$float")) return decode_number(json);
  if (json.is_string()) return json.get<std::string>();
  if (json.is_array()) {
    const List list = make_list();
    for (const Json& item : json) list.push_back(decode_value(item, tensors, shards));
    return list;
  }
  const auto tensor_at = [&](const char* key) { return tensors[json[key].get<std::string>()]; };
  if (json.contains("$tensor")) return tensor_at("$tensor");
  if (json.contains("$sparse")) return decode_sparse(json, tensors);
  if (shards != nullptr && json.contains("$shards")) return shards->placeholder(json);
  if (json.contains("$text")) {
    const at::Tensor bytes = tensor_at("$text");
    return std::string(static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes());
  }
  if (json.contains("$list")) {
    const at::Tensor packed = tensor_at("$list");
    if (packed.is_floating_point()) return unpack_numbers<double>(packed);
    return packed.dtype() == at::kBool ? unpack_numbers<bool>(packed)
                                       : unpack_numbers<int64_t>(packed);
  }
  if (json.contains("$tuple"))
    return c10::ivalue::Tuple::create(
        decode_value(json["$tuple"], tensors, shards).toListRef().vec());
  const bool numbered = json.contains("$numbered");
  return decode_dict(numbered ? json["$numbered"] : json, numbered, tensors, shards);
}

c10::IValue map_tensors(const c10::IValue& value,
                        const std::function<at::Tensor(const at::Tensor&)>& replace) {
  if (value.isTensor() || value.isNone()) {
    const at::Tensor made = replace(value.isNone() ? at::Tensor() : value.toTensor());
    return made.defined() ? made : value;
  }
  if (value.isGenericDict()) {
    const Dict dict = value.toGenericDict().copy();
    for (const auto& entry : dict) entry.setValue(map_tensors(entry.value(), replace));
    return dict;
  }
  if (value.isTuple()) {
    std::vector<c10::IValue> items = value.toTupleRef().elements().vec();
    for (c10::IValue& item : items) item = map_tensors(item, replace);
    return c10::ivalue::Tuple::create(std::move(items));
  }
  if (!value.isList() || std::ranges::all_of(value.toListRef(), &c10::IValue::isScalar))
    return value;
  const List list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, map_tensors(list.get(i), replace));
  return list;
}

std::string fingerprint(const c10::IValue& value, const std::string& path) {
  NamedTensors tensors;
  std::string text = dump_json(encode_value(value, path, tensors));
  for (const auto& item : tensors)
    text += concat(item->dtype(), item->sizes(), checksum(bytes_of(plain_cpu(*item))));
  return checksum(std::as_bytes(std::span(text)));
}

}  // namespace torchrig::detail
