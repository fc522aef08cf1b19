#pragma once

#include "torchrig/exported/input_layout.h"
#include "torchrig/exported/interpreter.h"
#include "torchrig/inference/token_plan.h"

namespace torchrig::detail {

/// A program in one set of modes, for calls on the CPU with no gradients. It holds nothing that
/// depends on a weight's values or on a call's sizes.
class CompiledProgram {
 public:
  /// The caller's inputs are those of the graph that do not outlive a call.
  CompiledProgram(Graph graph, const Values& values, std::shared_ptr<const Layers> layers,
                  std::vector<bool> is_training, const std::vector<std::string>& disabled_passes);

  const std::vector<bool>& modes() const { return setting_->is_training; }
  const Graph& graph() const { return *setting_->graph; }
  std::vector<c10::IValue> run(std::vector<c10::IValue> inputs,
                               std::shared_ptr<const Changes> changes = {}) const;

 private:
  struct OutputLayout {
    size_t place;
    size_t dims;
    InputLayout layout;
  };

  std::shared_ptr<const CallSetting> setting_;
  std::optional<TokenPlan> token_plan_;
  /// The places of the caller's images.
  std::vector<size_t> images_;
  /// For the outputs that are in new memory.
  std::vector<OutputLayout> layouts_;
};

}  // namespace torchrig::detail
