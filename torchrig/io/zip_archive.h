#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "torchrig/io/stored_tensor.h"

namespace caffe2::serialize {
class PyTorchStreamReader;
}  // namespace caffe2::serialize

namespace torchrig::detail {

/// The records of a PyTorch zip file. LibTorch reads its directory; the data stays in the file.
class ZipArchive {
 public:
  explicit ZipArchive(const std::shared_ptr<const InputFile>& file)
      : ZipArchive(file, 0, file->size()) {}
  /// An archive that is a range of a file.
  ZipArchive(std::shared_ptr<const InputFile> file, uint64_t offset, uint64_t size);

  const std::shared_ptr<const InputFile>& file() const { return file_; }
  bool has(const std::string& name) const;
  std::vector<std::string> names() const;
  Blob record(const std::string& name) const;
  /// A whole record, checked against its CRC. A compressed one may have at most 100 MB.
  std::string read(const std::string& name) const;

  /// Whether the file still has the records that it had when it was opened.
  bool is_unchanged() const;

 private:
  std::shared_ptr<const InputFile> file_;
  uint64_t offset_;
  std::shared_ptr<caffe2::serialize::PyTorchStreamReader> zip_;
};

using AddRecord = std::function<void(const std::string& name, std::span<const std::byte> bytes)>;

/// Writes a PyTorch zip file with the records that `fill` adds.
void write_zip(AtomicFile& file, const std::function<void(const AddRecord&)>& fill);

}  // namespace torchrig::detail
