#include "torchrig/io/pickled_tensors.h"

#include <bit>

#include <ATen/ATen.h>

#include "torchrig/core/sparse.h"
#include "torchrig/io/numpy_values.h"
#include "torchrig/io/safetensors.h"

namespace torchrig::detail {
namespace {

constexpr int kMostWrappers = 8;

PickledTensor unreadable_as(std::string_view what,
                            std::string_view cure = "Save it as a plain tensor") {
  return {.obstacle = concat(what, ". ", cure)};
}

// Before 0.2 a tensor was an object of a class such as torch.FloatTensor.
bool is_old_tensor_class(const PickleValue& callee) {
  return (callee.text.starts_with("torch\n") || callee.text.starts_with("torch.cuda\n")) &&
         callee.text.ends_with("Tensor");
}

bool is_variable_class(const PickleValue& callee) {
  return callee.is_global("torch.nn.parameter", "Parameter") ||
         callee.is_global("torch.autograd.variable", "Variable");
}

// A number, or the list of them that early versions wrote.
at::Tensor listed_numbers(const PickleValue& value, at::ScalarType dtype) {
  const auto number = [](const PickleValue* item) {
    return item->kind == PickleValue::Kind::Float ? std::bit_cast<double>(item->integer)
                                                  : static_cast<double>(item->integer);
  };
  std::vector<double> numbers;
  if (value.kind != PickleValue::Kind::Sequence) numbers.push_back(number(&value));
  std::ranges::transform(value.items, std::back_inserter(numbers), number);
  return at::tensor(numbers, at::kDouble).to(dtype);
}

}  // namespace

std::optional<PickledTensor> PickledTensors::find(const PickleValue& value,
                                                  const std::string& name) {
  std::optional<PickledTensor> found = find(value, name, 0);
  if (found && found->stored) found->stored->name = name;
  return found;
}

std::optional<PickledTensor> PickledTensors::find(const PickleValue& value, const std::string& name,
                                                  int depth) {
  if (auto storage = archive_.storage(value, name)) {
    storage->incidental = true;
    return PickledTensor{std::move(storage)};
  }
  if (value.kind != PickleValue::Kind::Call) return std::nullopt;
  if (const auto known = computed_.find(&value); known != computed_.end()) return known->second;
  if (depth > kMostWrappers) archive_.damaged(name);
  std::optional<PickledTensor> found;
  if (const auto array = NumpyArray::from(value)) {
    if (!array->dtype) return unreadable_as("a NumPy array of a type that LibTorch lacks");
    found = PickledTensor{array->stored(name, archive_.file(), archive_.values_owner())};
    found->stored->incidental = true;  // NOLINT(*-unchecked-optional-access)
  } else {
    found = rebuild(*value.callee, *value.arguments, value.state, name, depth);
  }
  if (found && found->stored && found->stored->blob->inflate) computed_.emplace(&value, *found);
  return found;
}

PickledTensor PickledTensors::wrapped(const PickleValue& value, const std::string& name,
                                      int depth) {
  std::optional<PickledTensor> inner = find(value, name, depth + 1);
  if (!inner) archive_.damaged(name);
  if (inner->stored) inner->stored->incidental = false;
  return *inner;
}

StoredTensor PickledTensors::part(const PickleValue& value, const std::string& name, int depth) {
  const PickledTensor inner = wrapped(value, name, depth);
  if (!inner.stored || inner.stored->blob->sparse) archive_.damaged(name);
  return *inner.stored;
}

std::optional<PickledTensor> PickledTensors::rebuild(const PickleValue& callee,
                                                     const PickleValue& arguments,
                                                     const PickleValue* state,
                                                     const std::string& name, int depth) {
  const PickleItems& fields = arguments.items;
  const auto field = [&](size_t i) -> const PickleValue* {
    return i < fields.size() ? fields[i] : nullptr;
  };
  const auto needed = [&](size_t i) -> const PickleValue& {
    if (i >= fields.size()) archive_.damaged(name);
    return *fields[i];
  };
  const bool has_state =
      state != nullptr && state->kind == PickleValue::Kind::Sequence && !state->items.empty();
  if (is_old_tensor_class(callee) && has_state) return PickledTensor{strided(state->items, name)};
  // Of a variable's forms of state, only the longer starts with its values.
  const bool state_has_values = has_state && state->items.size() > 3;
  if (is_variable_class(callee) && (state_has_values || !fields.empty()))
    return wrapped(state_has_values ? *state->items[0] : *fields[0], name, depth);
  if (callee.text.starts_with("numpy.ma")) return unreadable_as("a masked NumPy array");
  if (callee.is_global("torch.storage", "_load_from_bytes"))
    return unreadable_as("a storage inside a plain pickle");

  const std::string_view function = callee.text.substr(callee.text.find('\n') + 1);
  if (!callee.text.starts_with("torch") || !function.starts_with("_rebuild_")) return std::nullopt;
  if (function == "_rebuild_tensor") return PickledTensor{strided(fields, name)};
  // (storage, offset, sizes, strides, requires_grad, hooks[, dtype in v3][, flags])
  if (function == "_rebuild_tensor_v2")
    return PickledTensor{strided(fields, name, nullptr, field(6))};
  if (function == "_rebuild_tensor_v3")
    return PickledTensor{strided(fields, name, &needed(6), field(7))};
  if (function.starts_with("_rebuild_sparse")) return sparse(fields, name, depth);
  if (function == "_rebuild_qtensor") return quantized(fields, name, depth);
  if (function.starts_with("_rebuild_parameter")) {  // (tensor, requires_grad, hooks[, attributes])
    PickledTensor tensor = wrapped(needed(0), name, depth);
    if (field(3) != nullptr) tensor.attributes = field(3);
    return tensor;
  }
  if (function.starts_with("_rebuild_from_type")) {  // (function, class, its arguments, attributes)
    auto tensor = depth < kMostWrappers ? rebuild(needed(0), needed(2), nullptr, name, depth + 1)
                                        : std::nullopt;
    if (!tensor || needed(0).text.ends_with("_rebuild_wrapper_subclass"))
      return unreadable_as("a tensor of the subclass " + escape(needed(1).class_name()));
    tensor->attributes = field(3);
    return tensor;
  }
  // (array or tensor, dtype, device, requires_grad). NumPy has no bfloat16, so that was widened.
  if (function.starts_with("_rebuild_device_tensor") || function == "_rebuild_xla_tensor") {
    const StoredTensor values = part(needed(0), name, depth);
    const at::ScalarType dtype = dtype_of(needed(1), name);
    if (values.dtype == dtype) return PickledTensor{values};
    return PickledTensor{computed_tensor(name, dtype, values.sizes, archive_.file(),
                                         [values, dtype] { return values.read().to(dtype); })};
  }
  if (function.starts_with("_rebuild_meta"))
    return unreadable_as("a tensor on the meta device, which has no values",
                         "Save it once it has them");
  if (function.starts_with("_rebuild_nested") || function == "_rebuild_njt")
    return unreadable_as("a nested tensor", "Save its unbind() instead");
  return unreadable_as("a tensor that only " + escape(callee.class_name()) + " can open");
}

at::ScalarType PickledTensors::dtype_of(const PickleValue& dtype, const std::string& name) const {
  const std::string text = dtype.class_name();
  const auto known = dtype_from_name(text.substr(text.find('.') + 1));
  if (!known)
    fail_on(archive_.path(), quote(name), " has the dtype ", quote(text),
            ", which we cannot read.");
  return *known;
}

StoredTensor PickledTensors::strided(const PickleItems& fields, const std::string& name,
                                     const PickleValue* dtype, const PickleValue* flags) {
  if (fields.size() < 4) archive_.damaged(name);
  std::optional<StoredTensor> tensor = archive_.storage(*fields[0], name);
  const auto sizes = dimensions_of(*fields[2]);
  const auto strides = dimensions_of(*fields[3]);
  if (!tensor || !sizes || !strides || fields[1]->kind != PickleValue::Kind::Int)
    archive_.damaged(name);
  if (dtype != nullptr) tensor->dtype = dtype_of(*dtype, name);
  tensor->sizes.assign(sizes->begin(), sizes->end());
  tensor->strides.assign(strides->begin(), strides->end());
  uint64_t skipped = 0;
  if (__builtin_mul_overflow(fields[1]->integer, at::elementSize(tensor->dtype), &skipped) ||
      __builtin_add_overflow(tensor->start, skipped, &tensor->start)) {
    archive_.damaged(name);
  }
  if (flags != nullptr && flags->items.size() <= 4) {
    tensor->conjugate = flags->find("conj") != nullptr;
    tensor->negate = flags->find("neg") != nullptr;
  }
  tensor->validate();
  return *tensor;
}

// Python writes (layout, (parts..., shape[, is_coalesced])), and TorchScript
// (layout's number, shape, requires_grad, parts...).
PickledTensor PickledTensors::sparse(const PickleItems& fields, const std::string& name,
                                     int depth) {
  if (fields.size() < 2) archive_.damaged(name);
  const bool scripted = fields[0]->kind == PickleValue::Kind::Int;
  std::optional<at::Layout> layout;
  if (scripted) {
    layout = fields[0]->integer == static_cast<int64_t>(at::kSparse) ? at::kSparse : at::kSparseCsr;
  } else if (const auto text = plain_value(*fields[0]); text && text->isString()) {
    layout = sparse_layout_named(text->toStringView().substr(text->toStringView().rfind('_') + 1));
  }
  if (!layout) return unreadable_as("a sparse tensor of an unknown layout");
  const size_t count = *layout == at::kSparse ? 2 : 3;
  const PickleItems& data = scripted ? fields : fields[1]->items;
  const size_t first = scripted ? 3 : 0;
  const auto shape =
      data.size() > first + count ? dimensions_of(*data[scripted ? 1 : count]) : std::nullopt;
  if (!shape) archive_.damaged(name);
  std::vector<StoredTensor> parts;
  parts.reserve(count);
  for (size_t i = 0; i < count; ++i) parts.push_back(part(*data[first + i], name, depth));
  const bool is_coalesced = !scripted && data.size() > count + 1 && data[count + 1]->integer != 0;
  return {sparse_tensor(name, std::move(parts), *shape, *layout, is_coalesced)};
}

// (storage, offset, sizes, strides, (scheme, scales, zero points[, dimension]), ...)
PickledTensor PickledTensors::quantized(const PickleItems& fields, const std::string& name,
                                        int depth) {
  if (fields.size() < 5 || fields[4]->items.size() < 3) archive_.damaged(name);
  if (fields[0]->kind == PickleValue::Kind::Persistent && fields[0]->arguments->items.size() > 1 &&
      fields[0]->arguments->items[1]->text.find('x') != std::string_view::npos)
    return unreadable_as("quantized to less than a byte", "Save its dequantize() instead");
  const StoredTensor integers = strided(fields, name);
  const PickleItems& scheme = fields[4]->items;
  std::vector<int64_t> along(integers.sizes.size(), 1);
  if (scheme.size() > 3) {
    if (static_cast<uint64_t>(scheme[3]->integer) >= along.size()) archive_.damaged(name);
    along[scheme[3]->integer] = integers.sizes[scheme[3]->integer];
  }
  const auto numbers = [&](const PickleValue& value) -> std::function<at::Tensor()> {
    const auto count = c10::multiply_integers(along);
    if (value.kind == PickleValue::Kind::Call) {
      const StoredTensor stored = part(value, name, depth);
      if (stored.numel() != count) archive_.damaged(name);
      return [stored, along] { return stored.read().view(along); };
    }
    if (std::max<int64_t>(std::ssize(value.items), 1) != count) archive_.damaged(name);
    return [&value, along, owner = archive_.values_owner()] {
      return listed_numbers(value, value.items.empty() ? at::kFloat : at::kDouble).view(along);
    };
  };
  return {.stored = computed_tensor(
              name, at::kFloat, integers.sizes, archive_.file(),
              [integers, scales = numbers(*scheme[1]), zeros = numbers(*scheme[2])] {
                return ((integers.read().to(at::kFloat) - zeros()) * scales()).to(at::kFloat);
              }),
          .was_quantized = true};
}

}  // namespace torchrig::detail
