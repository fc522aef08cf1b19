#include <bit>

#include "torchrig/core/sparse.h"
#include "torchrig/core/tensors.h"
#include "torchrig/io/opaque_value.h"
#include "torchrig/io/pickle_opcodes.h"
#include "torchrig/io/safetensors.h"
#include "torchrig/io/torch_archive.h"

namespace torchrig::detail {
namespace {

// Writes protocol 2, with only the calls that torch.load(weights_only=True) allows.
class PickleWriter {
 public:
  explicit PickleWriter(const c10::IValue& root) {
    put(opcode::kProto, uint8_t{2});
    write(root, 0);
    put(opcode::kStop);
    // Tied tensors refer to one storage. Keys have a fixed width, so they can be filled in now.
    first_ = first_of_same(tensors_);
    for (size_t i = 0; i < tensors_.size(); ++i)
      bytes_.replace(key_at_[i], kKeyWidth, key(first_[i]));
  }

  void write_records(const AddRecord& add, const ValuesOf& values_of) const {
    add("data.pkl", std::as_bytes(std::span(bytes_)));
    add("byteorder", std::as_bytes(std::span(std::string_view("little"))));
    for (size_t i = 0; i < tensors_.size(); ++i) {
      if (first_[i] != i) continue;
      add("data/" + key(i), bytes_of(plain_cpu(values_of(tensors_[i]))));
    }
  }

 private:
  static constexpr size_t kKeyWidth = 8;

  static std::string key(size_t index) {
    const std::string digits = std::to_string(index);
    return std::string(kKeyWidth - digits.size(), '0') + digits;
  }

  template <typename... Operands>
  void put(opcode::Code code, Operands... operands) {
    bytes_ += static_cast<char>(code);
    (bytes_.append(reinterpret_cast<const char*>(&operands), sizeof operands), ...);
  }

  void put_integer(int64_t value) { put(opcode::kLong1, uint8_t{8}, value); }

  void put_string(std::string_view text) {
    put(opcode::kBinUnicode, static_cast<uint32_t>(text.size()));
    bytes_ += text;
  }

  void put_global(std::string_view module, std::string_view name) {
    put(opcode::kGlobal);
    bytes_ += concat(module, '\n', name, '\n');
  }

  void put_integers(at::IntArrayRef values) {
    put(opcode::kMark);
    for (const int64_t value : values) put_integer(value);
    put(opcode::kTuple);
  }

  void write(const c10::IValue& value, size_t depth) {
    if (depth >= kMaxNesting) fail("The value nests past the limit of ", kMaxNesting, '.');
    if (value.isNone() || (value.isTensor() && !value.toTensor().defined())) {
      put(opcode::kNone);
    } else if (value.isBool()) {
      put(value.toBool() ? opcode::kNewTrue : opcode::kNewFalse);
    } else if (value.isInt()) {
      put_integer(value.toInt());
    } else if (value.isDouble()) {
      put(opcode::kBinFloat, __builtin_bswap64(std::bit_cast<uint64_t>(value.toDouble())));
    } else if (value.isComplexDouble()) {
      put_global("builtins", "complex");
      write(value.toComplexDouble().real(), depth);
      write(value.toComplexDouble().imag(), depth);
      put(opcode::kTuple2);
      put(opcode::kReduce);
    } else if (value.isString()) {
      if (!is_utf8(value.toStringRef()))
        fail("Names and text must be valid UTF-8, but this is not: ", quote(value.toStringRef()));
      put_string(value.toStringRef());
    } else if (value.isTensor()) {
      write_tensor(value.toTensor());
    } else if (const OpaqueValue* opaque = OpaqueValue::in(value)) {
      write_opaque(*opaque);
    } else {
      write_container(value, depth);
    }
  }

  void write_opaque(const OpaqueValue& value) {
    if (value.integer.empty()) {
      fail(value.description,
           " could not be read by load_object(), so a save would lose it. Erase or replace that "
           "entry first.");
    }
    put(opcode::kLong1, static_cast<uint8_t>(value.integer.size()));
    bytes_ += value.integer;
  }

  void write_container(const c10::IValue& value, size_t depth) {
    if (value.isTuple()) {
      put(opcode::kMark);
      for (const c10::IValue& item : value.toTupleRef().elements()) write(item, depth + 1);
      put(opcode::kTuple);
    } else if (value.isList()) {
      put(opcode::kEmptyList);
      put(opcode::kMark);
      for (const c10::IValue& item : value.toListRef()) write(item, depth + 1);
      put(opcode::kAppends);
    } else if (value.isGenericDict()) {
      put(opcode::kEmptyDict);
      put(opcode::kMark);
      for (const auto& entry : value.toGenericDict()) {
        write(entry.key(), depth + 1);
        write(entry.value(), depth + 1);
      }
      put(opcode::kSetItems);
    } else {
      fail("Cannot save a value of kind ", value.tagKind(),
           ". Use tensors, numbers, text, lists, tuples and dicts.");
    }
  }

  void write_sparse(const at::Tensor& tensor) {
    put_global("torch._utils", "_rebuild_sparse_tensor");
    put_global("torch.serialization", "_get_layout");
    put_string("torch.sparse_" + sparse_layout_name(tensor.layout()));
    put(opcode::kTuple1);
    put(opcode::kReduce);
    put(opcode::kMark);
    for (const at::Tensor& part : sparse_parts(tensor)) write_tensor(part);
    put_global("torch", "Size");
    put_integers(tensor.sizes());
    put(opcode::kTuple1);
    put(opcode::kReduce);
    if (tensor.is_sparse()) put(tensor.is_coalesced() ? opcode::kNewTrue : opcode::kNewFalse);
    put(opcode::kTuple);
    put(opcode::kTuple2);
    put(opcode::kReduce);
  }

  void write_tensor(const at::Tensor& tensor) {
    require_saveable(tensor, "A tensor");
    if (has_sparse_layout(tensor)) return write_sparse(tensor);
    const std::string_view storage = storage_class(tensor.scalar_type());
    const bool typed = !storage.empty();
    put_global("torch._utils", typed ? "_rebuild_tensor_v2" : "_rebuild_tensor_v3");
    put(opcode::kMark);
    put(opcode::kMark);
    put_string("storage");
    put_global(typed ? "torch" : "torch.storage", typed ? storage : "UntypedStorage");
    put_string(key(0));
    key_at_.push_back(bytes_.size() - kKeyWidth);
    tensors_.push_back(tensor);
    put_string("cpu");
    put_integer(tensor.numel() * (typed ? 1 : tensor.element_size()));
    put(opcode::kTuple);
    put(opcode::kBinPersId);
    put_integer(0);
    put_integers(tensor.sizes());
    put_integers(checked_strides(tensor.sizes()));
    put(opcode::kNewFalse);
    put_global("collections", "OrderedDict");
    put(opcode::kEmptyTuple);
    put(opcode::kReduce);
    if (!typed) put_global("torch", dtype_name(tensor.scalar_type()));
    put(opcode::kTuple);
    put(opcode::kReduce);
  }

  std::string bytes_;
  std::vector<at::Tensor> tensors_;
  std::vector<size_t> key_at_;
  std::vector<size_t> first_;
};

}  // namespace

void write_torch_archive(const c10::IValue& value, AtomicFile& file, const ValuesOf& values_of) {
  const PickleWriter pickle(value);
  write_zip(file, [&](const AddRecord& add) { pickle.write_records(add, values_of); });
}

}  // namespace torchrig::detail
