#include "torchrig/exported/operands.h"

#include <cmath>

#include <ATen/ScalarOps.h>

#include "torchrig/core/values.h"

namespace torchrig::detail {
namespace {

double float_in(const Json& value) {
  if (value == "Infinity") return INFINITY;
  if (value == "-Infinity") return -INFINITY;
  return value == "NaN" ? NAN : value.get<double>();
}

template <typename Enum>
Enum numbered_from_one(const Json& number, std::initializer_list<Enum> choices,
                       const Pt2Archive& archive) {
  const auto index = number.get<size_t>() - 1;
  if (index >= choices.size()) archive.damaged("it has an unknown layout or memory format");
  return choices.begin()[index];
}

c10::Device device_in(const Json& device, const Pt2Archive& archive) {
  const Json index = device.value("index", Json());
  const std::string name = device.at("type").get<std::string>() +
                           (index.is_null() ? "" : concat(':', index.get<int64_t>()));
  try {
    return {name};
  } catch (const c10::Error&) {
    fail_on(archive.path(), "its program is for the device ", quote(name),
            ", which this LibTorch does not know. Export it on the CPU.");
  }
}

bool fit_constant(c10::IValue& value, c10::TypeKind kind) {
  switch (kind) {
    case c10::TypeKind::TensorType:
      if (value.isNone()) value = at::Tensor();
      if (value.isScalar()) value = at::native::wrapped_scalar_tensor(value.toScalar());
      return value.isTensor();
    case c10::TypeKind::FloatType:
      if (value.isInt() || value.isBool()) value = value.toScalar().toDouble();
      return value.isDouble();
    case c10::TypeKind::IntType:
      if (value.isBool()) value = value.toScalar().toLong();
      return value.isInt();
    case c10::TypeKind::BoolType:
      if (value.isInt()) value = value.toInt() != 0;
      return value.isBool();
    case c10::TypeKind::NumberType:
    case c10::TypeKind::ComplexType:
      return value.isScalar();
    case c10::TypeKind::StringType:
      return value.isString();
    case c10::TypeKind::DeviceObjType:
      return value.isDevice();
    default:
      return kind == c10::TypeKind::AnyType ||
             (kind == c10::TypeKind::SymBoolType && value.isBool());
  }
}

bool fit_list(Operand& operand, const c10::TypePtr& item_type, size_t length,
              const std::vector<ValueInfo>& values) {
  if (operand.kind != Operand::Kind::List) {
    if (length == 0) return false;
    operand = {.kind = Operand::Kind::List, .items = std::vector(length, operand)};
  }
  operand.item_type = item_type;
  const List fixed(item_type);
  for (Operand& item : operand.items) {
    if (!fit_to_type(item, item_type, 0, values)) return false;
    if (item.kind == Operand::Kind::Constant) fixed.push_back(item.constant);
  }
  if (fixed.size() == operand.items.size()) operand = Operand::of(fixed);
  return true;
}

}  // namespace

bool is_users(const Json& spec) {
  return spec.contains("user_input") || spec.contains("constant_input") ||
         spec.contains("user_output");
}

const std::string* value_name(const Json& argument) {
  if (!argument.is_object() || argument.empty()) return nullptr;
  const auto entry = argument.begin();
  if (entry.key() == "as_optional_tensor") return value_name(*entry);
  if (entry.key() == "as_tensor") return &entry->at("name").get_ref<const std::string&>();
  return entry->contains("as_name") ? &entry->at("as_name").get_ref<const std::string&>() : nullptr;
}

std::optional<std::vector<Json>> list_items(const Json& argument) {
  if (!argument.is_object() || argument.empty() || !argument.begin()->is_array()) return {};
  std::string tag = argument.begin().key();
  if (tag == "as_nested_tensors") {
    tag = "as_tensors";
  } else if (tag.ends_with("_lists")) {
    tag.replace(tag.size() - 6, 6, "s");
  } else if (!tag.empty()) {
    tag.pop_back();
  }
  std::vector<Json> items;
  for (const Json& item : *argument.begin()) items.emplace_back()[tag] = item;
  return items;
}

c10::IValue read_constant(const Json& argument, const Pt2Archive& archive) {
  if (!argument.is_object() || argument.empty()) archive.damaged("an argument is empty");
  const std::string& tag = argument.begin().key();
  const Json& value = *argument.begin();
  if (tag.starts_with("as_sym_") || tag == "as_optional_tensor")
    return read_constant(value, archive);
  if (tag == "as_none") return {};
  if (tag == "as_int") return value.get<int64_t>();
  if (tag == "as_float") return float_in(value);
  if (tag == "as_bool") return value.get<bool>();
  if (tag == "as_string") return value.get<std::string>();
  if (tag == "as_complex")
    return c10::complex<double>(float_in(value.at("real")), float_in(value.at("imag")));
  if (tag == "as_scalar_type") return archive.dtype(value);
  if (tag == "as_device") return device_in(value, archive);
  if (tag == "as_layout") {
    return numbered_from_one(value,
                             {at::kSparse, at::kSparseCsr, at::kSparseCsc, at::kSparseBsr,
                              at::kSparseBsc, at::kMkldnn, at::kStrided},
                             archive);
  }
  if (tag == "as_memory_format") {
    using enum at::MemoryFormat;
    return numbered_from_one(value, {Contiguous, ChannelsLast, ChannelsLast3d, Preserve}, archive);
  }
  fail_on(archive.path(), "its program has an argument of the kind ", quote(tag),
          ", which only Python can make. Export a model that passes tensors and numbers.");
}

bool fit_to_type(Operand& operand, const c10::TypePtr& type, size_t length,
                 const std::vector<ValueInfo>& values) {
  using Kind = Operand::Kind;
  if (const auto optional = type->cast<c10::OptionalType>())
    return operand.is_none() || fit_to_type(operand, optional->getElementType(), length, values);
  if (const auto list = type->cast<c10::ListType>())
    return fit_list(operand, list->getElementType(), length, values);
  if (operand.kind == Kind::Constant) return fit_constant(operand.constant, type->kind());
  if (operand.kind == Kind::Device) return type->kind() == c10::TypeKind::DeviceObjType;
  if (operand.kind != Kind::Value) return false;
  const bool wants_tensor = type->kind() == c10::TypeKind::TensorType;
  if (values[operand.value].is_tensor && wants_tensor) return true;
  // Python takes a tensor of one element for a number.
  if (values[operand.value].is_tensor) {
    operand.kind = Kind::AsNumber;
  } else if (wants_tensor) {
    operand.kind = Kind::AsTensor;
  }
  if (type->kind() == c10::TypeKind::FloatType) operand.kind = Kind::AsDouble;
  return true;
}

}  // namespace torchrig::detail
