#pragma once

#include "torchrig/checkpoint/run_state.h"
#include "torchrig/module/state_dict.h"

namespace torchrig::detail {

/// One rank's resume from one checkpoint, in two stages, after each of which the ranks agree that
/// all went well. Otherwise each runs its Undo.
///
/// Taking back a write to a tensor needs a copy of it. So the first stage writes to none, and finds
/// all that can be wrong with the checkpoint. Only the program's own set() functions are left to
/// fail in the second, since they may read the weights. Copies are made only if there are any.
class Restoration {
 public:
  Restoration(const RunState& run, std::filesystem::path checkpoint, int rank, Undo& undo);

  void check_and_set_parts();
  void set_tensors_and_values();

 private:
  const Json& own() const;
  /// As this rank saved it, if that differed, or else from state.json. Undefined if in neither.
  at::Tensor saved_apart(const std::string& name) const;
  std::filesystem::path file_of(const std::string& part) const;
  LoadOptions load_options(const std::string& part, const RunTensors& run) const;

  void shape_buffers(const std::string& part, const RunTensors& run);
  void add_groups(const std::string& part, torch::optim::Optimizer& optimizer,
                  const RunTensors& run);
  void check_tensors(const RunTensors& run) const;
  void read_values();

  const RunState& run_;
  std::filesystem::path checkpoint_;
  int rank_;
  Undo& undo_;
  Json state_;
  NamedTensors tensors_;
  std::map<std::string, c10::IValue> values_;
  /// For the values with functions of the program's, from before any change.
  std::vector<std::function<void()>> ways_back_;
};

}  // namespace torchrig::detail
