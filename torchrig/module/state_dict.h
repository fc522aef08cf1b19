#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "torchrig/core/scope.h"
#include "torchrig/io/tensor_file.h"
#include "torchrig/module/parameters.h"

#pragma GCC visibility push(default)
namespace torchrig {

struct LoadOptions {
  /// Whether a missing, unexpected or misshapen key is an error. If not, it is in the report.
  bool strict = true;
  /// The entry of a nested checkpoint that holds the weights, such as "ema" or "state_dict.net".
  std::string key = {};
  /// Names to leave out, in the module or in the file. One may name a submodule, or use `*`.
  std::vector<std::string> skip = {};
  /// Gives the module's name for each name in the file, or an empty one to leave it out.
  std::function<std::string(const std::string&)> rename = {};
  /// Names, given like `skip`, of matrices that the file stores transposed.
  std::vector<std::string> transpose = {};
  /// Which of the module's tensors to load. Buffers are neither trainable nor frozen.
  Only only = Only::All;
};

struct LoadReport {
  std::vector<std::string> missing;     ///< In the module, not in the file.
  std::vector<std::string> unexpected;  ///< In the file, not in the module.
  std::vector<std::string> misshapen;   ///< In both, with different shapes.
  std::vector<std::string> notes;       ///< What was passed over or handled unasked.
};

/// Parameters and buffers by Python's names, in its order. They share the module's memory.
NamedTensors state_dict(const ModuleView& module);

/// Copies values into the module, converting dtype, layout and device. Ties stay, and take their
/// value from any one of their names. An error about keys leaves the module untouched.
LoadReport load_state_dict(const ModuleView& module, const NamedTensors& tensors,
                           const LoadOptions& options = {});

/// The same from anything that TensorFile opens, straight into the module's own memory. Tensors
/// on the meta device get memory on the CPU. If the module is fully sharded, all its ranks call
/// this, and each reads its own shares.
LoadReport load(const ModuleView& module, const std::filesystem::path& path,
                const LoadOptions& options = {});

struct SaveOptions {
  Metadata metadata = {};
  /// Gives the file's name for each name in the module, or an empty one to leave it out.
  std::function<std::string(const std::string&)> rename = {};
  /// Names in the module, given like LoadOptions::skip, of matrices to store transposed.
  std::vector<std::string> transpose = {};
  /// Which of the module's tensors to save. Buffers are neither trainable nor frozen.
  Only only = Only::All;
  /// What floating tensors are cast to.
  std::optional<at::ScalarType> dtype = {};
  /// If the tensors have more bytes than this, they go into shards under an index. 0 is no limit.
  int64_t max_shard_bytes = 0;
};

/// Writes the state dict as save_tensors() does. If the module is fully sharded, all its ranks call
/// this, and the first writes, a tensor at a time.
void save(const ModuleView& module, const std::filesystem::path& path,
          const SaveOptions& options = {});

}  // namespace torchrig
#pragma GCC visibility pop
