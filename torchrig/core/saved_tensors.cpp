#include "torchrig/core/saved_tensors.h"

#include <atomic>
#include <mutex>

#include <torch/csrc/autograd/engine.h>

namespace torchrig::detail {
namespace {

thread_local const SavedTensorScope::Make* innermost_hook_maker = nullptr;
std::atomic<SavedTensorHooks (*)(SavedTensorHooks)> hook_wrapper = nullptr;

// The parameters of execute() differ between versions of LibTorch.
template <typename Execute>
class ForwardingEngine;
template <typename... Args>
class ForwardingEngine<torch::autograd::variable_list (torch::autograd::Engine::*)(Args...)>
    : public torch::autograd::Engine {
 public:
  torch::autograd::variable_list execute(Args... args) override {
    return real_.load()->execute(args...);
  }

 protected:
  std::atomic<Engine*> real_ = nullptr;
};

// Autograd asks the default engine for the hooks of each tensor that it saves, and only Python's
// engine ever has any. From the first use of this file on, this is the default engine. It answers
// that one question, and passes all else to the engine that it replaced.
class HookingEngine : public ForwardingEngine<decltype(&torch::autograd::Engine::execute)> {
 public:
  static void install() {
    static std::mutex mutex;
    const std::scoped_lock lock(mutex);
    Engine& current = get_default_engine();
    if (&current == &instance()) return;
    instance().real_ = &current;
    torch::autograd::set_default_engine_stub([]() -> Engine& { return instance(); });
  }

  std::unique_ptr<torch::autograd::SavedVariableHooks> get_default_saved_variable_hooks() override {
    auto hooks = innermost_hook_maker != nullptr ? (*innermost_hook_maker)()
                                                 : real_.load()->get_default_saved_variable_hooks();
    const auto wrap = hook_wrapper.load();
    return wrap != nullptr ? wrap(std::move(hooks)) : std::move(hooks);
  }

  std::unique_ptr<torch::autograd::AnomalyMetadata> make_anomaly_metadata() override {
    return real_.load()->make_anomaly_metadata();
  }

#if __has_include(<torch/csrc/autograd/node_creation_hook.h>)
  std::vector<std::unique_ptr<torch::autograd::NodeCreationHook>> get_node_creation_hooks()
      override {
    return real_.load()->get_node_creation_hooks();
  }
#endif

 private:
  // Never freed: autograd may run during static destruction.
  static HookingEngine& instance() {
    static auto* engine = new HookingEngine;
    return *engine;
  }
};

}  // namespace

SavedTensorScope::SavedTensorScope(Make make)
    : make_(std::move(make)), outer_(innermost_hook_maker) {
  HookingEngine::install();
  innermost_hook_maker = &make_;
}

SavedTensorScope::~SavedTensorScope() {
  innermost_hook_maker = outer_;
}

void wrap_saved_tensor_hooks(SavedTensorHooks (*wrap)(SavedTensorHooks)) {
  hook_wrapper = wrap;
  HookingEngine::install();
}

}  // namespace torchrig::detail
