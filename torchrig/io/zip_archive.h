#pragma once

#include <memory>
#include <string>

#include "torchrig/io/stored_tensor.h"

namespace caffe2::serialize {
class PyTorchStreamReader;
}  // namespace caffe2::serialize

namespace torchrig::detail {

/// The records of a PyTorch zip file. LibTorch reads its directory; the data stays in the file.
class ZipArchive {
 public:
  explicit ZipArchive(std::shared_ptr<const InputFile> file);

  bool has(const std::string& name) const;
  Blob record(const std::string& name) const;
  /// A whole record of at most 100 MB, checked against its CRC.
  std::string read(const std::string& name) const;

 private:
  std::shared_ptr<const InputFile> file_;
  std::shared_ptr<caffe2::serialize::PyTorchStreamReader> zip_;
};

}  // namespace torchrig::detail
