#pragma once

#include <concepts>
#include <coroutine>
#include <functional>
#include <tuple>
#include <utility>
#include <vector>

#include <ATen/core/grad_mode.h>
#include <c10/core/InferenceMode.h>

#include "torchrig/core/scope.h"
#include "torchrig/module/module_view.h"

#pragma GCC visibility push(default)
namespace torchrig {
namespace detail {

/// A native module passes the flag on to its children, so parents must be set before them.
void set_training(const ModuleView& module, bool training);

/// Sets the module's flag alone, without calling its train().
void set_own_training_flag(const ModuleView& module, bool training);

/// Keeps modules in eval mode. Any threads may hold such scopes on the same modules.
class EvalFlags : Immovable {
 public:
  explicit EvalFlags(const std::vector<ModuleView>& modules);
  ~EvalFlags();

 private:
  /// In depth-first order. A root is its own parent.
  struct Held {
    ModuleView module;
    std::shared_ptr<torch::nn::Module> keep_alive;
    size_t parent;
  };

  void release();

  std::vector<Held> held_;
};

template <typename Guard>
class EvaluationScope {
 public:
  template <std::convertible_to<ModuleView>... Rest>
  [[nodiscard]] explicit EvaluationScope(const ModuleView& first, const Rest&... rest)
      : flags_({first, ModuleView(rest)...}) {}

 private:
  EvalFlags flags_;
  Guard guard_;
};

template <typename Result>
concept CoroutineResult = requires { typename std::coroutine_traits<Result>::promise_type; };

}  // namespace detail

/// Puts one or more modules in eval mode, and this thread in inference mode, until the scope ends.
/// Then each submodule gets its own flag back, so a frozen BatchNorm stays frozen. Where the
/// scopes of several threads overlap, that happens when the last one ends.
using Evaluation = detail::EvaluationScope<c10::InferenceMode>;

/// The same with no-grad mode, for modules that cache tensors which training uses later.
using NoGradEvaluation = detail::EvaluationScope<at::NoGradGuard>;

/// Wraps `function` so that each call runs in an Evaluation of the modules. A coroutine is refused:
/// its body would run after the scope has ended.
template <typename Function, typename... Modules>
  requires(sizeof...(Modules) > 0)
auto evaluating(Function function, Modules&&... modules) {
  if constexpr (std::invocable<Function&>) {
    static_assert(!detail::CoroutineResult<std::invoke_result_t<Function&>>,
                  "evaluating() cannot wrap a coroutine. Put an Evaluation between its awaits.");
  }
  return
      [function = std::make_shared<Function>(std::move(function)),
       held = std::tuple(detail::hold_module(std::forward<Modules>(modules))...)]<typename... Args>(
          Args&&... args) -> std::invoke_result_t<Function&, Args...>
        requires(!detail::CoroutineResult<std::invoke_result_t<Function&, Args...>>)
  {
    const auto scope = std::apply([](const auto&... m) { return Evaluation(*m...); }, held);
    return std::invoke(*function, std::forward<Args>(args)...);
  };
}

}  // namespace torchrig
#pragma GCC visibility pop
