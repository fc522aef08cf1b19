#include <ATen/ScalarOps.h>

#include "torchrig/core/values.h"
#include "torchrig/graph/graph.h"

namespace torchrig::detail {
namespace {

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
              const Values& values) {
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

bool fit_to_type(Operand& operand, const c10::TypePtr& type, size_t length, const Values& values) {
  using Kind = Operand::Kind;
  if (operand.kind == Kind::ByMode) {
    return std::ranges::all_of(
        operand.items, [&](Operand& item) { return fit_to_type(item, type, length, values); });
  }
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
