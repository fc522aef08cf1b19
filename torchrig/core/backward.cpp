#include "torchrig/core/backward.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

namespace torchrig::detail {
namespace {

// The engine gives no way to reach an outer pass from a nested one. But it runs a node's post hooks
// within that node's pass, even hooks that were added while the node ran.
struct AskOuterPass : torch::autograd::FunctionPostHook {
  torch::autograd::variable_list operator()(
      const torch::autograd::variable_list& outputs,
      const torch::autograd::variable_list& /*inputs*/) override {
    after_backward(owner, callback);
    return outputs;
  }

  std::weak_ptr<void> owner;
  std::function<void()> callback;
};

}  // namespace

bool is_in_backward() {
  return torch::autograd::get_current_graph_task_id() >= 0;
}

void after_backward(const std::weak_ptr<void>& owner, const std::function<void()>& callback) {
  torch::autograd::Engine::get_default_engine().queue_callback([owner, callback] {
    const auto alive = owner.lock();
    if (!alive) return;
    // When a pass ends, a node can be running only if it started that pass.
    const auto starter = torch::autograd::get_current_node();
    if (!starter) {
      callback();
      return;
    }
    const bool has_asked = std::ranges::any_of(starter->post_hooks(), [&](const auto& hook) {
      const auto* ours = dynamic_cast<const AskOuterPass*>(hook.get());
      return ours != nullptr && ours->owner.lock() == alive;
    });
    if (has_asked) return;
    auto hook = std::make_unique<AskOuterPass>();
    hook->owner = owner;
    hook->callback = callback;
    starter->add_post_hook(std::move(hook));
  });
}

}  // namespace torchrig::detail
