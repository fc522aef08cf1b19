#include "torchrig/io/torch_archive.h"

#include <ATen/ATen.h>

#include "torchrig/core/tensors.h"
#include "torchrig/io/safetensors.h"
#include "torchrig/io/zip_archive.h"

namespace torchrig::detail {
namespace {

using PickleKind = PickleValue::Kind;

constexpr auto kStorageClasses = std::to_array<std::pair<std::string_view, at::ScalarType>>({
    {"FloatStorage", at::kFloat},
    {"DoubleStorage", at::kDouble},
    {"HalfStorage", at::kHalf},
    {"BFloat16Storage", at::kBFloat16},
    {"LongStorage", at::kLong},
    {"IntStorage", at::kInt},
    {"ShortStorage", at::kShort},
    {"CharStorage", at::kChar},
    {"ByteStorage", at::kByte},
    {"BoolStorage", at::kBool},
    {"ComplexFloatStorage", at::kComplexFloat},
    {"ComplexDoubleStorage", at::kComplexDouble},
});

[[noreturn]] void reject_big_endian(const std::filesystem::path& path) {
  fail_on(path, "it was saved on a big-endian machine. Load and save it once with Python here.");
}

// A reference to a storage is ("storage", class, key, device, elements[, view]).
bool is_storage_reference(const PickleValue& value) {
  return value.kind == PickleKind::Persistent && value.arguments->items.size() >= 5 &&
         value.arguments->items[0]->text == "storage";
}

std::optional<at::ScalarType> storage_dtype(const PickleValue& reference) {
  const std::string name = reference.arguments->items[1]->class_name();
  if (name.ends_with(".UntypedStorage") || name.ends_with(".QInt8Storage") ||
      name.ends_with(".QUInt8Storage")) {
    return at::kByte;
  }
  if (name.ends_with(".QInt32Storage")) return at::kInt;
  for (const auto& [storage, dtype] : kStorageClasses) {
    if (name.substr(name.rfind('.') + 1) == storage) return dtype;
  }
  return std::nullopt;
}

bool read_integers(const PickleValue& sequence, std::vector<int64_t>& out) {
  if (sequence.kind != PickleKind::Sequence || sequence.items.size() > kMaxDimensions) return false;
  for (const PickleValue* item : sequence.items) {
    if (item->kind != PickleKind::Int) return false;
    out.push_back(item->integer);
  }
  return true;
}

bool calls_utility(const PickleValue& callee, std::initializer_list<std::string_view> names) {
  return std::ranges::any_of(names,
                             [&](auto name) { return callee.is_global("torch._utils", name); });
}

}  // namespace

TorchArchive::TorchArchive(std::shared_ptr<const InputFile> file, bool is_zip)
    : file_(std::move(file)) {
  if (is_zip) {
    open_zip();
  } else {
    open_legacy();
  }
}

void TorchArchive::open_zip() {
  const ZipArchive zip(file_);
  if (zip.has("byteorder") && zip.read("byteorder") == "big") reject_big_endian(path());
  format_ = zip.has("constants.pkl") ? "TorchScript" : "torch.save";
  const auto bytes = std::make_shared<std::string>(zip.read("data.pkl"));
  pickle_bytes_ = bytes;
  root_ = &reader_.emplace(*bytes, path()).next();
  find_blob_ = [zip](const std::string& key) { return zip.record("data/" + key); };
}

// Five pickles (a magic number, a version, facts about the machine, the object, and the keys of
// its storages), then each storage as its number of elements and their bytes.
void TorchArchive::open_legacy() {
  format_ = "torch.save (before 1.6)";
  const auto mapping = file_->map();
  pickle_bytes_ = mapping;
  PickleReader& reader =
      reader_.emplace(std::string_view(reinterpret_cast<const char*>(mapping->data()),
                                       std::min(file_->size(), kMaxHeaderBytes)),
                      path());
  if (reader.next().text != "\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19") {
    fail_on(path(), "a plain pickle, not a file from torch.save. Save it with torch.save.");
  }
  reader.next();
  const PickleValue* little_endian = reader.next().find("little_endian");
  if (little_endian != nullptr && little_endian->integer == 0) reject_big_endian(path());
  root_ = &reader.next();

  std::map<std::string_view, uint64_t> element_sizes;
  for (const PickleValue& value : reader.values()) {
    if (!is_storage_reference(value)) continue;
    if (const auto dtype = storage_dtype(value)) {
      element_sizes.emplace(value.arguments->items[2]->text.substr(0, 100),
                            at::elementSize(*dtype));
    }
  }
  const PickleValue& keys = reader.next();
  uint64_t offset = reader.position();
  for (const PickleValue* key : keys.items) {
    const auto known = element_sizes.find(key->text);
    if (known == element_sizes.end()) damaged(std::string(key->text));
    uint64_t size = 0;
    file_->read(offset, std::as_writable_bytes(std::span(&size, 1)));
    if (__builtin_mul_overflow(size, known->second, &size)) damaged(std::string(key->text));
    file_->require(offset + 8, size);
    blobs_[std::string(key->text)] = std::make_shared<Blob>(Blob{file_, offset + 8, size});
    offset += 8 + size;
  }
  find_blob_ = [this](const std::string& key) -> Blob { damaged(key); };
}

void TorchArchive::damaged(const std::string& name) const {
  fail_on(path(), "the description of ", quote(name), " makes no sense. The file is damaged.");
}

StoredTensor TorchArchive::storage(const PickleValue& reference, const std::string& name) {
  if (!is_storage_reference(reference)) damaged(name);
  const auto& fields = reference.arguments->items;
  const auto dtype = storage_dtype(reference);
  if (!dtype || fields[2]->text.size() > 100) damaged(name);
  const std::string key(fields[2]->text);
  if (!blobs_.contains(key)) blobs_.emplace(key, std::make_shared<Blob>(find_blob_(key)));
  StoredTensor tensor{.name = name, .dtype = *dtype, .blob = blobs_.at(key)};
  // Before PyTorch 0.4.1 a storage could be a view of another: (key, offset, elements).
  if (fields.size() > 5 && fields[5]->items.size() == 3) {
    const auto offset = static_cast<uint64_t>(fields[5]->items[1]->integer);
    if (offset > tensor.blob->size) damaged(name);
    tensor.start = offset * at::elementSize(*dtype);
  }
  return tensor;
}

std::optional<StoredTensor> TorchArchive::tensor(const PickleValue& value,
                                                 const std::string& name) {
  if (value.kind != PickleKind::Call) return std::nullopt;
  const PickleValue* callee = value.callee;
  const PickleValue* arguments = value.arguments;
  // A parameter wraps a tensor, and a subclass wraps the call that makes one.
  for (int wrappers = 0; wrappers < 4 && !arguments->items.empty(); ++wrappers) {
    const auto& items = arguments->items;
    if (calls_utility(*callee, {"_rebuild_parameter", "_rebuild_parameter_with_state",
                                "_rebuild_device_tensor_from_cpu_tensor"}) &&
        items[0]->kind == PickleKind::Call) {
      callee = items[0]->callee;
      arguments = items[0]->arguments;
    } else if (callee->is_global("torch._tensor", "_rebuild_from_type_v2") && items.size() > 2) {
      callee = items[0];
      arguments = items[2];
    }
  }
  if (!calls_utility(*callee, {"_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"})) {
    return std::nullopt;
  }
  // (storage, offset, sizes, strides, requires_grad, hooks[, dtype in v3][, flags])
  const auto& fields = arguments->items;
  const bool names_dtype = calls_utility(*callee, {"_rebuild_tensor_v3"});
  if (fields.size() < (names_dtype ? 7U : 4U)) damaged(name);
  StoredTensor tensor = storage(*fields[0], name);
  if (names_dtype) {
    const std::string dtype = fields[6]->class_name();
    const auto known = dtype_from_name(dtype.substr(dtype.find('.') + 1));
    if (!known)
      fail_on(path(), quote(name), " has the dtype ", quote(dtype), ", which we cannot read.");
    tensor.dtype = *known;
  }
  uint64_t skipped = 0;
  if (fields[1]->kind != PickleKind::Int || !read_integers(*fields[2], tensor.sizes) ||
      !read_integers(*fields[3], tensor.strides) ||
      __builtin_mul_overflow(fields[1]->integer, at::elementSize(tensor.dtype), &skipped) ||
      __builtin_add_overflow(tensor.start, skipped, &tensor.start)) {
    damaged(name);
  }
  if (const size_t flags = names_dtype ? 7 : 6;
      fields.size() > flags && fields[flags]->items.size() <= 4) {
    tensor.conjugate = fields[flags]->find("conj") != nullptr;
    tensor.negate = fields[flags]->find("neg") != nullptr;
  }
  tensor.validate();
  return tensor;
}

std::string_view storage_class(at::ScalarType dtype) {
  for (const auto& [name, known] : kStorageClasses) {
    if (known == dtype) return name;
  }
  return {};
}

}  // namespace torchrig::detail
