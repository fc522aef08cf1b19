#pragma once

#include <list>

#include "torchrig/checkpoint/run.h"
#include "torchrig/checkpoint/saved_checkpoint.h"
#include "torchrig/module/key_matching.h"

namespace torchrig::detail {

/// One rank's resume from one checkpoint, in two stages, after each of which the ranks agree that
/// all went well. Otherwise each runs its Undo.
///
/// Taking back a write to a tensor needs a copy of it. So the first stage writes to none, and finds
/// all that can be wrong with the checkpoint. Only the program's own set() functions are left to
/// fail in the second, since they may read the weights. Copies are made only if there are any.
class Restoration {
 public:
  enum class Extent : uint8_t { kAll, kWeights };

  Restoration(const Run& run, const std::filesystem::path& checkpoint, int rank, Extent extent,
              Undo& undo);

  void check_and_set_parts();
  void set_tensors_and_values();

 private:
  /// A module, and what its file has for it.
  struct Load {
    ModuleTree tree;
    FileMatch match;
  };

  /// The parts that are to be restored.
  Parts choose_parts();
  void shape_buffers(const std::string& part, const TensorFile& file);
  void match_module(const std::string& part, const ModuleView& module);
  void add_groups(const std::string& part, torch::optim::Optimizer& optimizer);
  void check_tensors();
  void read_values();
  void set_part(const std::string& name, const CheckpointPart& part);
  void restore_decay(const std::string& part, std::optional<double>& decay);
  void set_values(Undo* undo);

  const Run& run_;
  Extent extent_;
  Undo& undo_;
  SavedCheckpoint saved_;
  std::vector<Ema> new_emas_;
  Parts parts_;
  RunTensors tensors_;
  std::list<Load> loads_;
  std::map<std::string, c10::IValue> values_;
  /// For the values with functions of the program's, from before any change.
  std::vector<std::function<void()>> ways_back_;
};

}  // namespace torchrig::detail
