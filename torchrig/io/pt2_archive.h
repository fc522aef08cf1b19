#pragma once

#include "torchrig/io/contents.h"
#include "torchrig/io/json.h"
#include "torchrig/io/zip_archive.h"

namespace torchrig::detail {

constexpr std::string_view kPt2Format = "torch.export";
/// The archive_version of a quantized program, which PyTorch and older releases therefore refuse.
constexpr std::string_view kQuantizedVersion = "torchrig-quantized-1";

/// One program's part of a file from torch.export.save, or of an AOTInductor package. Nothing in it
/// is executed, and its pickles are never opened.
class Pt2Archive {
 public:
  /// A weight, a buffer or a constant.
  struct Payload {
    /// Its blob is null if it cannot be read.
    StoredTensor stored;
    std::string record;
    /// Whether it is in the program's state dict. Constants and non-persistent buffers are not.
    bool is_state = true;
    bool is_parameter = false;
    bool requires_grad = false;
    bool is_pickled = false;
    /// Set if `torchrig quantize` has stored it in int8 or bfloat16: the dimension of its blocks.
    std::optional<int64_t> quantized_along = {};

    /// Why it cannot be read.
    Unreadable obstacle() const;
  };

  static bool is_in(const ZipArchive& zip);

  /// Sorted. Throws for an archive of a version that we do not read.
  static std::vector<std::string> programs_in(const ZipArchive& zip);

  /// An empty name means the only program.
  explicit Pt2Archive(ZipArchive zip, std::string program = "");

  const ZipArchive& zip() const { return zip_; }
  const std::filesystem::path& path() const { return zip_.file()->path(); }
  const std::string& name() const { return name_; }
  /// Whether the program is compiled code, with no graph beside it.
  bool is_native() const { return is_native_; }

  /// Where the program's module is in that of a larger one: "model.encoder.", or nothing. The names
  /// of its payloads start with this.
  const std::string& prefix() const { return prefix_; }
  void set_prefix(std::string prefix) { prefix_ = std::move(prefix); }

  /// Its own, or the one in that record. Throws if its schema is not the one that we read.
  Json read_program(const std::string& record = "") const;
  Json read_json_record(const std::string& record) const;
  std::vector<Payload> payloads() const;
  /// The record that lists those of a kind, "weights" or "constants".
  std::string config_record(const std::string& kind) const;

  /// The archive has its own numbers for dtypes.
  at::ScalarType dtype(const Json& number) const;

  /// Calls `read`, and reports JSON that lacks what it looks for as damage.
  template <typename Function>
  auto expecting_schema(const Function& read) const {
    try {
      return read();
    } catch (const Json::exception& error) {
      damaged(escape(std::string_view(error.what()).substr(0, 200)));
    }
  }
  [[noreturn]] void damaged(const std::string& how) const;

 private:
  void add_payloads(const std::string& kind, std::vector<Payload>& all) const;

  ZipArchive zip_;
  std::string name_;
  std::string prefix_;
  bool is_native_ = false;
};

}  // namespace torchrig::detail
