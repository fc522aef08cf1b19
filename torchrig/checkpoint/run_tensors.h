#pragma once

#include <map>
#include <unordered_map>

#include "torchrig/checkpoint/checkpoint_part.h"
#include "torchrig/io/tensor_file.h"

namespace torchrig::detail {

using Parts = std::map<std::string, CheckpointPart>;

/// The tensors that a run's modules and optimizers have at one moment. A module's are named
/// "model/0.weight". One that is optimised and in no module is loose, and named "optimizer/0".
class RunTensors {
 public:
  struct Entry {
    at::Tensor tensor;
    bool is_buffer = false;
    bool is_loose = false;
    bool is_persistent = true;

    /// Whether state.json refers to it, and not its module's file.
    bool is_extra() const { return is_loose || !is_persistent || tensor.layout() != at::kStrided; }
  };

  explicit RunTensors(const Parts& parts);

  const torch::OrderedDict<std::string, Entry>& entries() const { return entries_; }
  std::vector<at::Tensor> parameters() const;
  /// Of the first entry that is this tensor, or else empty.
  std::string name_of(const at::Tensor& tensor) const;

 private:
  void add(const std::string& name, const Entry& entry);

  torch::OrderedDict<std::string, Entry> entries_;
  std::unordered_map<const void*, std::string> names_;
};

/// Whether a wrapper or a sharded step keeps it equal on all ranks.
bool is_kept_equal(const at::Tensor& parameter);

/// Whether the ranks may have different states of it.
bool may_differ(const torch::optim::Optimizer& optimizer);

/// Gives all handles of `tensor` the values of `saved`: in place, or if the shape or a sparse
/// layout forbids that, in new memory.
void overwrite(const at::Tensor& tensor, const at::Tensor& saved);

/// As replace_data(), and returns the way back.
std::function<void()> replace_data_undoably(const at::Tensor& tensor, const at::Tensor& data);

/// Returns the way back from any number of calls of overwrite(). It holds a copy of the values.
std::function<void()> back_up(const at::Tensor& tensor);

}  // namespace torchrig::detail
