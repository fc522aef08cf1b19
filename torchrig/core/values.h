#pragma once

#include <ATen/core/Dict.h>
#include <ATen/core/List.h>
#include <ATen/core/ivalue.h>
#include <ATen/core/jit_type.h>

#include "torchrig/core/text.h"

// Nests of dicts, lists, numbers and tensors, as Python's state dicts are.
namespace torchrig::detail {

using Dict = c10::impl::GenericDict;
using List = c10::impl::GenericList;

inline Dict make_dict(std::initializer_list<std::pair<c10::IValue, c10::IValue>> entries = {}) {
  Dict dict(c10::AnyType::get(), c10::AnyType::get());
  for (const auto& [key, value] : entries) dict.insert(key, value);
  return dict;
}

inline List make_list() {
  return List(c10::AnyType::get());
}

/// The entry of a dict, or None.
inline c10::IValue lookup(const c10::IValue& dict, const c10::IValue& key) {
  if (!dict.isGenericDict()) return {};
  const Dict entries = dict.toGenericDict();
  const auto found = entries.find(key);
  return found != entries.end() ? found->value() : c10::IValue();
}

/// The items of a list or a tuple.
inline std::vector<c10::IValue> items_of(const c10::IValue& value, std::string_view what) {
  if (value.isTuple()) return value.toTupleRef().elements().vec();
  if (!value.isList()) fail("The saved state lacks the list ", quote(what), '.');
  return value.toListRef().vec();
}

/// A number, which Python may have saved as an int, a float, a bool or a tensor.
inline double number_of(const c10::IValue& value, std::string_view what) {
  if (value.isTensor() && value.toTensor().numel() == 1) return value.toTensor().item<double>();
  if (!value.isScalar()) fail("The saved state lacks the number ", quote(what), '.');
  return value.toScalar().toDouble();
}

inline double number_at(const c10::IValue& dict, const char* key) {
  return number_of(lookup(dict, key), key);
}

}  // namespace torchrig::detail
