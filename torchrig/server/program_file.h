#pragma once

#include "torchrig/exported/exported.h"
#include "torchrig/io/file.h"
#include "torchrig/server/write_watch.h"

namespace torchrig::detail {

/// One version of a model's file.
struct ProgramFile {
  std::filesystem::path path;
  FileStamp stamp;
  bool trusts_native_code = false;

  void require_unchanged() const {
    if (FileStamp::of(path) != stamp) throw FileHasChanged();
  }
  bool is_script() const { return path.extension() == ".pt"; }
  /// Whether it is an AOTInductor package. Asking loads none of its code.
  bool is_native() const;
};

/// An exported program without its weights, a TorchScript module, or an AOTInductor package, with
/// one way to call them all. The front and each worker have their own.
class LoadedProgram {
 public:
  using BeforeWrite = WriteWatch::BeforeWrite;

  /// `same_in_eval` is as in ExportedOptions.
  LoadedProgram(const ProgramFile& file, at::Device device, bool same_in_eval);

  ModuleView module() const;
  /// Call this once a pool or a Weights has the module, in eval mode, and before the next two.
  void find_own_tensors();
  /// Whether its code shows that. TorchScript's writes to tensors show only in a call.
  bool changes_itself() const;
  /// Whether that is proved.
  bool keeps_rows_apart() const { return keeps_rows_apart_; }

  /// For TorchScript, only the names in it are real.
  ServedSignature signature() const;
  /// The most that the first size of its inputs may be.
  int64_t most_rows() const;
  /// Throws a StatusError for inputs that an exported program does not take.
  void check(const Tensors& inputs) const;

  /// As WriteWatch::run(). An exported program states its writes, and is not watched.
  TensorsByName call(const Tensors& inputs, const BeforeWrite& before_write) const;

 private:
  detail::FlatInputs flat_inputs(const Tensors& inputs, at::Device device) const;
  TensorsByName call_unwatched(const Tensors& inputs) const;

  at::Device device_;
  Exported exported_ = nullptr;
  std::shared_ptr<torch::jit::Module> script_;
  bool is_native_;
  WriteWatch watch_;
  Tensors written_;
  bool keeps_rows_apart_ = false;
};

}  // namespace torchrig::detail
