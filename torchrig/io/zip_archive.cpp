#include "torchrig/io/zip_archive.h"

#include <cstring>

#include <ATen/ATen.h>
#include <caffe2/serialize/inline_container.h>

#include "torchrig/io/checksum.h"
#include "torchrig/io/file.h"

namespace torchrig::detail {
namespace {

// Deflate cannot shrink data by more than this.
constexpr uint64_t kMaxInflation = 1032;

// Gives an InputFile to LibTorch's zip reader.
class ZipSource : public caffe2::serialize::ReadAdapterInterface {
 public:
  ZipSource(std::shared_ptr<const InputFile> file, uint64_t offset, uint64_t size)
      : file_(std::move(file)), offset_(offset), size_(size) {}
  size_t size() const override { return size_; }
  size_t read(uint64_t position, void* buffer, size_t count, const char* /*what*/) const override {
    // The caller is C code, which takes a short count for an error.
    try {
      file_->read(offset_ + position, {static_cast<std::byte*>(buffer), count});
      return count;
    } catch (const Error&) {
      return 0;
    }
  }

 private:
  std::shared_ptr<const InputFile> file_;
  uint64_t offset_;
  uint64_t size_;
};

// Whether it ends with a directory, and that lacks the record of a version. PyTorch writes that
// one among the last, and the directory's size is in the record that ends the file.
bool is_foreign_zip(const InputFile& file) {
  constexpr size_t kEndRecordBytes = 22;
  constexpr size_t kSizeField = 12;
  const uint64_t length = std::min<uint64_t>(file.size(), 128 << 10);
  const std::string tail = file.read(file.size() - length, length);
  const size_t end = tail.rfind("PK\5\6");
  if (end == std::string::npos || end + kEndRecordBytes > length) return false;
  uint32_t size = 0;
  std::memcpy(&size, &tail[end + kSizeField], sizeof size);
  return tail.find("/version", end - std::min<size_t>(end, size)) == std::string::npos;
}

template <typename Function>
auto with_zip_errors(const InputFile& file, const Function& function) {
  try {
    return function();
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    if (is_foreign_zip(file))
      fail_on(file.path(), "a zip file, but not one from torch.save. Unpack it first.");
    fail_on(file.path(),
            "not a whole PyTorch zip archive. It is truncated or damaged, or another kind of zip "
            "file; if it is a download, repeat that. (",
            escape(reason(error).substr(0, 120)), ')');
  }
}

// LibTorch's reader checks no CRC. It is in the record's header or, as PyTorch writes it, in a
// descriptor after the data.
bool matches_crc(const Blob& blob, uint64_t header_offset, const std::string& bytes) {
  const InputFile& file = *blob.file;
  const uint64_t end = blob.offset + blob.size;
  const bool has_descriptor = !blob.inflate && file.read(end, 4) == "PK\7\10";
  uint32_t stored = 0;
  file.read(has_descriptor ? end + 4 : header_offset + 14,
            std::as_writable_bytes(std::span(&stored, 1)));
  // Zero is what torch.serialization.set_crc32_options(False) leaves.
  return stored == 0 || stored == crc32(bytes, kZipPolynomial);
}

}  // namespace

ZipArchive::ZipArchive(std::shared_ptr<const InputFile> file, uint64_t offset, uint64_t size)
    : file_(std::move(file)), offset_(offset), zip_(with_zip_errors(*file_, [&] {
        return std::make_shared<caffe2::serialize::PyTorchStreamReader>(
            std::make_shared<ZipSource>(file_, offset, size));
      })) {}

bool ZipArchive::has(const std::string& name) const {
  return with_zip_errors(*file_, [&] { return zip_->hasRecord(name); });
}

std::vector<std::string> ZipArchive::names() const {
  return with_zip_errors(*file_, [&] { return zip_->getAllRecords(); });
}

Blob ZipArchive::record(const std::string& name) const {
  if (!has(name)) {
    fail_on(file_->path(), "the archive lacks its record ", quote(name), ". The file is damaged.");
  }
  return with_zip_errors(*file_, [&] {
    Blob blob{file_, offset_ + zip_->getRecordOffset(name), zip_->getRecordSize(name)};
    constexpr uint64_t kMethodField = 8;
    if (file_->read(offset_ + zip_->getRecordHeaderOffset(name) + kMethodField, 2) ==
        std::string(2, '\0')) {
      file_->require(blob.offset, blob.size);
      return blob;
    }
    file_->require(blob.offset, blob.size / kMaxInflation);
    blob.inflate = [zip = zip_, file = file_, name, size = blob.size] {
      at::Tensor bytes = at::empty({static_cast<int64_t>(size)}, at::kByte);
      with_zip_errors(*file, [&] { return zip->getRecord(name, bytes.data_ptr(), size); });
      return bytes;
    };
    return blob;
  });
}

std::string ZipArchive::read(const std::string& name) const {
  const Blob blob = record(name);
  if (blob.inflate && blob.size > kMaxHeaderBytes)
    fail_on(file_->path(), "its record ", quote(name), " is past the limit of 100 MB.");
  std::string bytes(blob.size, '\0');
  blob.read(0, std::as_writable_bytes(std::span(bytes)));
  if (!matches_crc(blob, offset_ + zip_->getRecordHeaderOffset(name), bytes)) {
    fail_on(file_->path(), "its record ", quote(name),
            " fails its checksum. The file is damaged; get a fresh copy.");
  }
  return bytes;
}

// The id is a hash of all records' names and checksums, so it tells a chmod() from a `cp -p`.
bool ZipArchive::is_unchanged() const try {
  return !file_->has_changed() ||
         (!file_->was_written() && read(".data/serialization_id") == zip_->serializationId());
} catch (const Error&) {
  return false;
}

void write_zip(AtomicFile& file, const std::function<void(const AddRecord&)>& fill) {
  // The zip writer calls back from C code and from its destructor, so errors wait until it is gone.
  std::exception_ptr error;
  {
    caffe2::serialize::PyTorchStreamWriter zip([&](const void* data, size_t size) {
      try {
        if (!error) file.write({static_cast<const std::byte*>(data), size});
      } catch (const Error&) {
        error = std::current_exception();
      }
      return size;
    });
    fill([&](const std::string& name, std::span<const std::byte> bytes) {
      zip.writeRecord(name, bytes.data(), bytes.size());
    });
    zip.writeEndOfFile();
  }
  if (error) std::rethrow_exception(error);
}

}  // namespace torchrig::detail
