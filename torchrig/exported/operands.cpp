#include "torchrig/exported/operands.h"

#include <cmath>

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

Size read_size(const Json& size) {
  if (size.contains("as_int")) return size.at("as_int").get<int64_t>();
  if (!size.contains("as_expr")) return Size::unknown();
  return Size::parse(size.at("as_expr").at("expr_str").get_ref<const std::string&>());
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

}  // namespace torchrig::detail
