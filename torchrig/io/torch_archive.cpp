#include "torchrig/io/torch_archive.h"

#include <ATen/ATen.h>

#include "torchrig/io/pt2_archive.h"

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
  if (name.ends_with("UntypedStorage") || name.starts_with("torch.QUInt")) return at::kByte;
  if (name.ends_with(".QInt8Storage")) return at::kChar;
  if (name.ends_with(".QInt32Storage")) return at::kInt;
  for (const auto& [storage, dtype] : kStorageClasses) {
    if (name.substr(name.rfind('.') + 1) == storage) return dtype;
  }
  return std::nullopt;
}

}  // namespace

TorchArchive::TorchArchive(std::shared_ptr<const InputFile> file, bool is_zip)
    : file_(std::move(file)) {
  if (is_zip) {
    open_zip(zip_.emplace(file_));
  } else {
    open_legacy();
  }
}

TorchArchive::TorchArchive(ZipArchive zip, std::string stem)
    : file_(zip.file()), stem_(std::move(stem)) {
  open_zip(zip_.emplace(std::move(zip)));
}

void TorchArchive::start_reading(std::string_view bytes, std::shared_ptr<const void> owner) {
  const auto both = std::make_shared<std::pair<std::shared_ptr<const void>, PickleReader>>(
      std::move(owner), PickleReader(bytes, path()));
  reader_ = {both, &both->second};
}

void TorchArchive::open_zip(const ZipArchive& zip) {
  if (zip.has("byteorder") && zip.read("byteorder") == "big") reject_big_endian(path());
  if (Pt2Archive::is_in(zip))
    fail_on(path(), "a program from torch.export. Read it with load_exported() or load_tensors().");
  if (zip.has(".data/extern_modules"))
    fail_on(path(), "an archive from torch.package. In Python, save its model's state_dict().");
  format_ = zip.has("constants.pkl") ? "TorchScript" : "torch.save";
  // NumPy's arrays are inside the pickle, so it may be as large as the file.
  const auto bytes = std::make_shared<std::string>(zip.read(stem_ + ".pkl"));
  start_reading(*bytes, bytes);
  root_ = &reader_->next();
}

// Five pickles (a magic number, a version, facts about the machine, the object, and the keys of
// its storages), then each storage as its number of elements and their bytes.
void TorchArchive::open_legacy() {
  format_ = "torch.save (before 1.6)";
  const auto mapping = file_->map();
  start_reading({reinterpret_cast<const char*>(mapping->data()), file_->size()}, mapping);
  PickleReader& reader = *reader_;
  if (const std::string_view magic = reader.next().text;
      magic != "\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19" && magic != "119547037146038801333356") {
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
}

void TorchArchive::damaged(const std::string& name) const {
  fail_on(path(), "the description of ", quote(name), " makes no sense. The file is damaged.");
}

std::optional<StoredTensor> TorchArchive::storage(const PickleValue& reference,
                                                  const std::string& name) {
  if (!is_storage_reference(reference)) return std::nullopt;
  const auto& fields = reference.arguments->items;
  const auto dtype = storage_dtype(reference);
  if (!dtype || fields[2]->text.size() > 100) damaged(name);
  const std::string key(fields[2]->text);
  if (!blobs_.contains(key)) {
    if (!zip_) damaged(key);
    blobs_.emplace(key, std::make_shared<Blob>(zip_->record(stem_ + '/' + key)));
  }
  StoredTensor tensor{.name = name, .dtype = *dtype, .strides = {1}, .blob = blobs_.at(key)};
  uint64_t elements = tensor.blob->size / at::elementSize(*dtype);
  // Before PyTorch 0.4.1 a storage could be a view of another: (key, offset, elements).
  if (fields.size() > 5 && fields[5]->items.size() == 3) {
    const auto offset = static_cast<uint64_t>(fields[5]->items[1]->integer);
    if (offset > elements) damaged(name);
    tensor.start = offset * at::elementSize(*dtype);
    elements = std::min<uint64_t>(elements - offset, fields[5]->items[2]->integer);
  }
  tensor.sizes = {static_cast<int64_t>(elements)};
  return tensor;
}

std::string_view storage_class(at::ScalarType dtype) {
  for (const auto& [name, known] : kStorageClasses) {
    if (known == dtype) return name;
  }
  return {};
}

}  // namespace torchrig::detail
