#pragma once

#include "torchrig/io/file.h"
#include "torchrig/module/module_view.h"
#include "torchrig/server/backends/write_watch.h"

namespace torchrig::detail {

/// One version of a model's file.
struct ProgramFile {
  enum class Kind : uint8_t { Exported, Script, Native };

  /// Looks into the file, but loads none of its code.
  static ProgramFile at(const std::filesystem::path& path, const FileStamp& stamp);

  void require_unchanged() const {
    if (FileStamp::of(path) != stamp) throw FileHasChanged();
  }

  std::filesystem::path path;
  FileStamp stamp = {};
  Kind kind = Kind::Exported;
};

/// What a file itself says of one of its methods.
struct MethodFacts {
  struct Input {
    ServedTensor served;
    bool is_optional = false;
    /// A dict, a list or a tuple, whose items are inputs named "NAME.KEY" or "NAME.0".
    bool is_dict = false;
    bool is_list = false;
  };

  std::string name;
  /// Why it cannot be called, if so.
  std::string problem = {};
  std::vector<Input> inputs = {};
  std::vector<ServedTensor> outputs = {};
  /// If not, only the names are real.
  bool has_types = false;
  /// The most that the first size of its inputs may be.
  int64_t most_rows = INT64_MAX;
  /// Empty if it is proved that they do not.
  std::string why_rows_may_mix = {};
  /// Whether its code shows that it changes the model.
  bool writes = false;
  bool is_main = false;
  /// Whether padding costs it little.
  bool skips_padding = false;
};

struct BackendCall {
  const std::string& method;
  /// The model may write to these.
  const TensorsByName& inputs;
  /// If not null, the call works on this in place of what the model writes to, and leaves the new
  /// state there, on the CPU. It is empty for the values in the file.
  Tensors* own_state = nullptr;
  /// If set, the model may write to itself.
  WriteWatch::BeforeWrite before_write = {};
  /// As in Invocation.
  std::span<const int64_t> lengths = {};
};

/// One kind of file, loaded, and without its weights if a pool can have those. The front and each
/// worker have their own. One thread at a time may call it.
class Backend : Immovable {
 public:
  /// `same_in_eval` is as in ExportedOptions. Native code runs as it is loaded.
  static std::unique_ptr<Backend> load(const ProgramFile& file, at::Device device,
                                       bool same_in_eval);
  virtual ~Backend() = default;

  virtual ModuleView module() const = 0;
  /// Call this once a pool or a Weights has the module, in eval mode, and before the next two.
  virtual std::vector<MethodFacts> prepare() = 0;
  /// Throws a StatusError for inputs that it does not take. Any thread may call this.
  virtual void check(const std::string& /*method*/, const TensorsByName& /*inputs*/) const {}
  /// Throws WritesToItself, before the write, unless the call allows for that.
  TensorsByName call(const BackendCall& call);

 protected:
  explicit Backend(at::Device device) : device_(device) {}
  virtual TensorsByName run(const BackendCall& call) = 0;

  const at::Device device_;
};

std::unique_ptr<Backend> load_exported_backend(const ProgramFile& file, at::Device device,
                                               bool same_in_eval);
std::unique_ptr<Backend> load_script_backend(const ProgramFile& file, at::Device device);
std::unique_ptr<Backend> load_native_backend(const ProgramFile& file, at::Device device);

/// A copy of the tensor's whole storage, made by operators, so that a Pipeline brings it in.
at::Tensor copy_of_storage(const at::Tensor& tensor);
/// What the tensor is in its own storage, in that of such a copy.
at::Tensor same_view_in(const at::Tensor& copy, const at::Tensor& tensor);

}  // namespace torchrig::detail
