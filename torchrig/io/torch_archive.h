#pragma once

#include <memory>
#include <optional>
#include <unordered_map>

#include <ATen/core/ivalue.h>

#include "torchrig/io/contents.h"
#include "torchrig/io/pickle.h"
#include "torchrig/io/zip_archive.h"

namespace torchrig::detail {

/// A file from torch.save, in the zip format or the one before 1.6, or a TorchScript or
/// torch::save archive: a pickle, and the storages that it refers to.
class TorchArchive : Immovable {
 public:
  TorchArchive(std::shared_ptr<const InputFile> file, bool is_zip);
  /// The pickle STEM.pkl, whose storages are in the folder STEM.
  explicit TorchArchive(ZipArchive zip, std::string stem = "data");

  const std::shared_ptr<const InputFile>& file() const { return file_; }
  const std::filesystem::path& path() const { return file_->path(); }
  const std::string& format() const { return format_; }
  /// Null for the format before 1.6.
  const ZipArchive* zip() const { return zip_ ? &*zip_ : nullptr; }

  const PickleValue& root() const { return *root_; }
  size_t pickle_size() const { return reader_->position(); }
  /// Keeps the values, and the bytes that they point into, alive.
  std::shared_ptr<void> values_owner() const { return reader_; }

  /// The elements of a storage that the pickle refers to, as a vector.
  std::optional<StoredTensor> storage(const PickleValue& reference, const std::string& name);

  [[noreturn]] void damaged(const std::string& name) const;

 private:
  void open_zip(const ZipArchive& zip);
  void open_legacy();
  void start_reading(std::string_view bytes, std::shared_ptr<const void> owner);

  std::shared_ptr<const InputFile> file_;
  std::optional<ZipArchive> zip_;
  std::string stem_ = "data";
  std::string format_;
  std::shared_ptr<PickleReader> reader_;
  const PickleValue* root_ = nullptr;
  std::unordered_map<std::string, std::shared_ptr<const Blob>> blobs_;
};

/// All tensors in an archive, named by their paths with dots between the keys.
Contents list_tensors(TorchArchive& archive);

/// All of an archive, read. What has no near IValue becomes an OpaqueValue.
c10::IValue read_object(TorchArchive& archive);

/// Writes a value as torch.save would, in a form that torch.load(weights_only=True) accepts.
void write_torch_archive(const c10::IValue& value, AtomicFile& file,
                         const ValuesOf& values_of = std::identity());

/// The name of the storage class that torch.save gives a dtype; empty if it has none.
std::string_view storage_class(at::ScalarType dtype);

}  // namespace torchrig::detail
