#include "torchrig/module/evaluation.h"

#include "torchrig/module/tree.h"

namespace torchrig::detail {

void set_training(const ModuleView& module, bool training) {
  if (module.is_training() == training) return;
  if (const auto* script = module.script()) {
    script->_ivalue()->setAttr("training", training);
  } else {
    module.native()->train(training);
  }
}

EvalFlags::EvalFlags(const std::vector<ModuleView>& modules) {
  for (const ModuleView& root : modules) {
    for (const auto& node : ModuleTree(root).nodes) {
      torch::nn::Module* native = node.module.native();
      saved_.push_back({node.module, native != nullptr ? native->weak_from_this().lock() : nullptr,
                        node.module.is_training()});
    }
  }
  for (const Saved& entry : saved_) set_training(entry.module, false);
}

EvalFlags::~EvalFlags() {
  for (const Saved& entry : saved_) set_training(entry.module, entry.training);
}

}  // namespace torchrig::detail
