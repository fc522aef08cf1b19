#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <torch/ordered_dict.h>

#pragma GCC visibility push(default)
namespace torchrig {

namespace detail {
struct Contents;
}

using NamedTensors = torch::OrderedDict<std::string, at::Tensor>;
using Metadata = std::map<std::string, std::string>;

struct TensorInfo {
  std::string name;
  at::ScalarType dtype = at::kFloat;
  std::vector<int64_t> shape = {};
  /// The earlier name that has the same elements; empty if there is none.
  std::string tied_to = {};
  at::Layout layout = at::kStrided;

  int64_t numel() const;
  /// As a dense tensor.
  int64_t bytes() const;
};

/// An open file of tensors, whose data is read on demand. The format is told by content:
/// safetensors, torch.save, torch.export, TorchScript, torch::save, a pack, an index of shards, a
/// model's folder, or a folder from torch.distributed.checkpoint. Nothing in a file is executed. In
/// a nested checkpoint, names are paths with dots. Weights that cannot be read are an error, never
/// left out.
class TensorFile {
 public:
  explicit TensorFile(const std::filesystem::path& path);

  /// The tensors below `key`, without that prefix. With no key: those of a lone "state_dict",
  /// "model" or "model_state_dict" entry if there is one, and otherwise all. Of an exported
  /// program, its state dict.
  TensorFile select(const std::string& key = "") const;

  const std::filesystem::path& path() const { return path_; }
  const std::string& format() const;
  const Metadata& metadata() const;
  /// What was passed over, such as Python objects beside the weights.
  const std::vector<std::string>& notes() const;
  std::vector<TensorInfo> tensors() const;

  /// One tensor, in memory of its own.
  at::Tensor read(const std::string& name) const;

  /// All tensors, on the CPU, with their ties. With `map` they are private mappings of the file,
  /// read as they are touched; the file may then be replaced or deleted, but not rewritten in
  /// place.
  NamedTensors read_all(bool map = true) const;

 private:
  friend const detail::Contents& contents_of(const TensorFile& file);
  struct State;

  std::filesystem::path path_;
  std::shared_ptr<const State> state_;
};

/// TensorFile(path).select(key).read_all()
NamedTensors load_tensors(const std::filesystem::path& path, const std::string& key = "");

struct WriteOptions {
  /// What floating tensors are cast to. A finite value that would not stay so is an error.
  std::optional<at::ScalarType> dtype = {};
  /// If the tensors have more bytes than this, "NAME.EXT" becomes "NAME-00001-of-00002.EXT" and so
  /// on, under "NAME.EXT.index.json". 0 is no limit.
  int64_t max_shard_bytes = 0;
};

/// Writes a file atomically, in the format that its extension names: .safetensors, or .pt, .pth,
/// .pth.tar, .bin or .ckpt for torch.save's. Tied tensors are stored once. Only safetensors has
/// metadata.
void save_tensors(const NamedTensors& tensors, const std::filesystem::path& path,
                  const Metadata& metadata = {});
void save_tensors(const NamedTensors& tensors, const std::filesystem::path& path,
                  const Metadata& metadata, const WriteOptions& options);

/// Python's torch.load and torch.save, for nests of dicts, lists, tuples, tensors, numbers and
/// text. Sizes, sets, bytes, dtypes and NumPy's values are read as the nearest of these, and other
/// Python objects as opaque capsules, with a warning.
c10::IValue load_object(const std::filesystem::path& path);
void save_object(const c10::IValue& value, const std::filesystem::path& path);

}  // namespace torchrig
#pragma GCC visibility pop
