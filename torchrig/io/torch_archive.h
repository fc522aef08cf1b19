#pragma once

#include <functional>
#include <memory>
#include <optional>

#include <ATen/core/ivalue.h>

#include "torchrig/io/pickle.h"
#include "torchrig/io/stored_tensor.h"

namespace torchrig::detail {

/// A file from torch.save, in the zip format or the one before 1.6, or a TorchScript or
/// torch::save archive: a pickle, and the storages that it refers to.
class TorchArchive : Immovable {
 public:
  TorchArchive(std::shared_ptr<const InputFile> file, bool is_zip);

  const std::filesystem::path& path() const { return file_->path(); }
  const std::string& format() const { return format_; }
  const PickleValue& root() const { return *root_; }
  size_t pickle_size() const { return reader_ ? reader_->position() : 0; }

  /// The tensor that a value describes, if it describes a dense one.
  std::optional<StoredTensor> tensor(const PickleValue& value, const std::string& name);

 private:
  void open_zip();
  void open_legacy();
  [[noreturn]] void damaged(const std::string& name) const;
  StoredTensor storage(const PickleValue& reference, const std::string& name);

  std::shared_ptr<const InputFile> file_;
  std::string format_;
  std::shared_ptr<void> pickle_bytes_;
  std::optional<PickleReader> reader_;
  const PickleValue* root_ = nullptr;
  std::function<Blob(const std::string& key)> find_blob_;
  std::map<std::string, std::shared_ptr<const Blob>> blobs_;
};

/// All tensors in an archive, named by their paths with dots between the keys.
Contents list_tensors(TorchArchive& archive);

/// All of an archive, read. What is neither a container, a plain value nor a tensor becomes None.
c10::IValue read_object(TorchArchive& archive);

/// Writes a value as torch.save would, in a form that torch.load(weights_only=True) accepts.
void write_torch_archive(const c10::IValue& value, AtomicFile& file);

/// The name of the storage class that torch.save gives a dtype; empty if it has none.
std::string_view storage_class(at::ScalarType dtype);

}  // namespace torchrig::detail
