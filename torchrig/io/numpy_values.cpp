#include "torchrig/io/numpy_values.h"

#include <cstring>
#include <numeric>

#include <ATen/ATen.h>

#include "torchrig/core/tensors.h"

namespace torchrig::detail {
namespace {

constexpr auto kNumpyDtypes = std::to_array<std::pair<std::string_view, at::ScalarType>>({
    {"b1", at::kBool},
    {"i1", at::kChar},
    {"i2", at::kShort},
    {"i4", at::kInt},
    {"i8", at::kLong},
    {"u1", at::kByte},
    {"u2", at::kUInt16},
    {"u4", at::kUInt32},
    {"u8", at::kUInt64},
    {"f2", at::kHalf},
    {"f4", at::kFloat},
    {"f8", at::kDouble},
    {"c8", at::kComplexFloat},
    {"c16", at::kComplexDouble},
});

// NumPy 2 has moved its functions from numpy.core to numpy._core.
bool calls_numpy(const PickleValue& value, std::string_view line_and_name) {
  return value.kind == PickleValue::Kind::Call && value.callee->text.starts_with("numpy") &&
         value.callee->text.ends_with(line_and_name);
}

// Empty for text, objects and dates. Records, and numbers that extensions add, get no dtype.
std::optional<NumpyArray> of_dtype(const PickleValue& dtype) {
  if (!dtype.calls("numpy", "dtype") || dtype.arguments->items.empty()) return std::nullopt;
  const std::string_view code = dtype.arguments->items[0]->text;
  if (code.empty() || std::string_view("OSUMm").find(code[0]) != std::string_view::npos)
    return std::nullopt;
  NumpyArray array{std::nullopt};
  for (const auto& [known, type] : kNumpyDtypes) {
    if (known == code) array.dtype = type;
  }
  if (dtype.arguments->items[0]->is_global("ml_dtypes", "bfloat16")) array.dtype = at::kBFloat16;
  array.is_big_endian =
      dtype.state != nullptr && dtype.state->items.size() > 1 && dtype.state->items[1]->text == ">";
  return array;
}

at::Tensor numbers_in(const std::string& bytes, at::ScalarType dtype, bool is_big_endian) {
  const at::Tensor numbers =
      at::empty({static_cast<int64_t>(bytes.size() / at::elementSize(dtype))}, dtype);
  const std::span<std::byte> out = bytes_of(numbers);
  std::ranges::copy(std::as_bytes(std::span(bytes)).first(out.size()), out.begin());
  const size_t width = at::elementSize(at::toRealValueType(dtype));
  for (size_t i = 0; is_big_endian && i < out.size(); i += width)
    std::ranges::reverse(out.subspan(i, width));
  return numbers;
}

}  // namespace

std::optional<c10::IValue> numpy_scalar(const PickleValue& value) {
  if (!calls_numpy(value, "\nscalar") || value.arguments->items.size() != 2) return std::nullopt;
  const auto type = of_dtype(*value.arguments->items[0]);
  const auto data = python_bytes(*value.arguments->items[1]);
  if (!type || !type->dtype || !data || data->stored.size() > 32) return std::nullopt;
  const std::string bytes = data->decode();
  if (bytes.size() != at::elementSize(*type->dtype)) return std::nullopt;
  if (*type->dtype == at::kBool) return bytes[0] != 0;
  at::Scalar number = numbers_in(bytes, *type->dtype, type->is_big_endian).item();
  if (number.type() == at::kUInt64) return std::nullopt;
  return number;
}

std::optional<NumpyArray> NumpyArray::from(const PickleValue& value) {
  // The state is (version, shape, dtype, is_fortran, data), and protocol 5's arguments are
  // (data, dtype, shape, order[, dimensions]).
  const bool in_state = calls_numpy(value, "\n_reconstruct") && value.state != nullptr &&
                        value.state->items.size() == 5;
  if (!in_state && !(calls_numpy(value, "\n_frombuffer") && value.arguments->items.size() >= 4))
    return std::nullopt;
  const PickleItems& fields = in_state ? value.state->items : value.arguments->items;
  auto array = of_dtype(*fields[in_state ? 2 : 1]);
  if (!array) return std::nullopt;
  const auto shape = dimensions_of(*fields[in_state ? 1 : 2]);
  const auto data = python_bytes(*fields[in_state ? 4 : 0]);
  if (!shape || !data) return NumpyArray{std::nullopt};
  array->shape = *shape;
  array->data = *data;
  array->order.resize(shape->size());
  std::iota(array->order.begin(), array->order.end(), 0);
  if (in_state ? fields[3]->integer != 0 : fields[3]->text == "F") {
    std::ranges::reverse(array->order);
  } else if (!in_state && fields[3]->text == "K" && fields.size() > 4) {
    // The shape is then that in memory, and `axes` transposes it.
    const auto axes = dimensions_of(*fields[4]);
    if (!axes || !std::ranges::is_permutation(*axes, array->order)) return NumpyArray{std::nullopt};
    for (size_t d = 0; d < axes->size(); ++d) {
      array->shape[d] = (*shape)[(*axes)[d]];
      array->order[(*axes)[d]] = static_cast<int64_t>(d);
    }
  }
  return array;
}

StoredTensor NumpyArray::stored(const std::string& name,
                                const std::shared_ptr<const InputFile>& file,
                                const std::shared_ptr<void>& owner) const {
  const at::ScalarType type = dtype.value_or(at::kByte);
  Dimensions in_memory;
  for (const int64_t d : order) in_memory.push_back(shape[d]);
  const auto reject = [name, file] {
    fail_on(file->path(), "the shape of ", quote(name),
            " does not fit its data. The file is damaged.");
  };
  StoredTensor tensor = computed_tensor(name, type, in_memory, file, [=, array = *this] {
    static_cast<void>(owner);
    const std::string bytes = array.data.decode();
    if (bytes.size() != c10::multiply_integers(in_memory) * at::elementSize(type)) reject();
    return numbers_in(bytes, type, array.is_big_endian);
  });
  if (std::cmp_greater(tensor.nbytes(), data.stored.size())) reject();
  const Dimensions strides = tensor.strides;
  for (size_t d = 0; d < order.size(); ++d) tensor.strides[order[d]] = strides[d];
  tensor.sizes.assign(shape.begin(), shape.end());
  return tensor;
}

}  // namespace torchrig::detail
