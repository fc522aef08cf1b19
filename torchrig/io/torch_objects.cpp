#include "torchrig/core/values.h"
#include "torchrig/core/warnings.h"
#include "torchrig/io/opaque_value.h"
#include "torchrig/io/pickled_tensors.h"

namespace torchrig::detail {
namespace {

// Turns an archive's pickled value into an IValue, within limits that keep the work in proportion
// to the file.
class ObjectReader {
 public:
  explicit ObjectReader(TorchArchive& archive)
      : pickled_(archive), limits_(archive.path(), archive.pickle_size()) {}

  c10::IValue read(const PickleValue& tagged, const std::string& name) {
    const PickleValue& value = without_type_tag(tagged);
    limits_.spend(name.size() + python_bytes(value).value_or(PythonBytes()).stored.size());
    if (auto plain = plain_value(value)) return *plain;
    if (const auto tensor = pickled_.find(value, name)) {
      if (tensor->stored) return read_tensor(*tensor->stored);
      return skip(name, "a tensor that cannot be read");
    }
    if (value.kind == PickleValue::Kind::BigInt) return read_integer(value, name);
    if (!limits_.enter(value)) return skip(name, "a container that holds itself");
    c10::IValue result = read_container(value, name);
    limits_.leave();
    return result;
  }

  std::vector<std::string> skipped() const { return skipped_.lines(); }

 private:
  c10::IValue read_container(const PickleValue& value, const std::string& name) {
    if (const auto entries = dict_entries(value)) return read_dict(*entries, name);
    if (const auto sequence = sequence_of(value)) {
      const List list = make_list();
      for (const PickleValue* item : *sequence->items) list.push_back(read(*item, name));
      return sequence->is_tuple ? c10::IValue(c10::ivalue::Tuple::create(list.vec()))
                                : c10::IValue(list);
    }
    const std::string type = value.class_name();
    if (type == "builtins.range" || type == "__builtin__.xrange") {
      const auto range =
          value.kind == PickleValue::Kind::Call ? dimensions_of(*value.arguments) : std::nullopt;
      if (range && range->size() == 3) return read_range(*range, name);
    }
    if (type == "argparse.Namespace" || type == "types.SimpleNamespace" ||
        type.starts_with("__torch__")) {
      if (const auto attributes = attributes_of(value)) return read_dict(*attributes, name);
    }
    return skip(name, type);
  }

  c10::IValue read_dict(const PickleItems& entries, const std::string& name) {
    const Dict dict = make_dict();
    for (size_t i = 0; i + 1 < entries.size(); i += 2) {
      const c10::IValue key = read(*entries[i], name);
      if (key.isString() || key.isInt() || key.isDouble() || key.isBool()) {
        dict.insert_or_assign(key,
                              read(*entries[i + 1], key.isString() ? key.toStringRef() : name));
      } else {
        dict.insert_or_assign(concat("(entry ", i / 2, ')'),
                              skip(name, "a dict's entry whose key is neither text nor a number"));
      }
    }
    return dict;
  }

  c10::IValue read_range(const std::vector<int64_t>& range, const std::string& name) {
    constexpr size_t kLongestRange = 50'000;
    const List list = make_list();
    for (int64_t i = range[0]; range[2] > 0 ? i < range[1] : i > range[1];) {
      limits_.spend(0);
      if (list.size() == kLongestRange) return skip(name, "range, past the limit of 50,000 items");
      list.push_back(i);
      if (__builtin_add_overflow(i, range[2], &i)) break;
    }
    return list;
  }

  at::Tensor read_tensor(const StoredTensor& stored) {
    at::Tensor& tensor = tensors_[{stored.blob.get(), stored.start, stored.dtype, stored.sizes,
                                   stored.strides, stored.conjugate, stored.negate}];
    if (!tensor.defined()) tensor = stored.read();
    return tensor;
  }

  c10::IValue skip(const std::string& name, const std::string& type) {
    skipped_.add(name, type);
    limits_.spend(name.size() + type.size());
    auto value = c10::make_intrusive<OpaqueValue>();
    value->description = concat(name.empty() ? "A value" : quote(name), " (", escape(type), ')');
    return c10::IValue::make_capsule(std::move(value));
  }

  c10::IValue read_integer(const PickleValue& number, const std::string& name) {
    if (number.integer != 0 || number.text.size() > UINT8_MAX)
      return skip(name, "int, past 64 bits");
    limits_.spend(number.text.size());
    auto value = c10::make_intrusive<OpaqueValue>();
    value->integer = number.text;
    return c10::IValue::make_capsule(std::move(value));
  }

  using TensorKey =
      std::tuple<const Blob*, uint64_t, at::ScalarType, Dimensions, Dimensions, bool, bool>;
  PickledTensors pickled_;
  WalkLimits limits_;
  std::map<TensorKey, at::Tensor> tensors_;
  SkippedObjects skipped_;
};

}  // namespace

c10::IValue read_object(TorchArchive& archive) {
  ObjectReader reader(archive);
  c10::IValue value = reader.read(archive.root(), "");
  if (const auto lines = reader.skipped(); !lines.empty())
    rank_zero_warn(escape(archive.path().string()) + ": " + comma_list(lines) + '.');
  return value;
}

}  // namespace torchrig::detail
