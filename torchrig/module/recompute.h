#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <tuple>
#include <vector>

#include <ATen/core/grad_mode.h>

#include "torchrig/core/scope.h"
#include "torchrig/module/module_view.h"

#pragma GCC visibility push(default)
namespace torchrig {
namespace detail {

/// The first run of a recomputed function. What autograd saves in this scope is dropped, and
/// `rerun` is later given `inputs` to make it again.
class RecomputeScope : Immovable {
 public:
  using Rerun = std::function<void(const std::vector<at::Tensor>& inputs)>;

  RecomputeScope(const std::vector<at::Tensor>& inputs, Rerun rerun);
  ~RecomputeScope();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Visits a tensor, or those in optionals, vectors and tuples at any depth.
template <typename Value, typename Visit>
void for_each_tensor(Value& value, const Visit& visit) {
  if constexpr (std::same_as<Value, at::Tensor>) {
    visit(value);
  } else if constexpr (requires { std::tuple_size<Value>::value; }) {
    std::apply([&](auto&... item) { (for_each_tensor(item, visit), ...); }, value);
  } else if constexpr (requires { value.has_value() && &*value; }) {
    if (value.has_value()) for_each_tensor(*value, visit);
  } else if constexpr (requires { value.emplace_back(), &value[0]; }) {
    for (auto& item : value) for_each_tensor(item, visit);
  }
}

/// A callable that can be kept until backward. For a module it calls forward().
template <typename Function>
auto hold_function(Function&& function) {
  // A wrapper from make_ddp converts to a module too, but must be called itself.
  if constexpr (std::constructible_from<ModuleView, Function> &&
                !requires { function.no_sync(); }) {
    return [module = hold_module(std::forward<Function>(function))](auto&... inputs) {
      return call_forward(*module, inputs...);
    };
  } else {
    return std::decay_t<Function>(std::forward<Function>(function));
  }
}

}  // namespace detail

/// Activation checkpointing: returns `function(inputs...)`, keeps none of its activations, and runs
/// it again when backward needs them. `function` is any callable, or a module.
///
/// The second run has the same random draws, autocast and synchronised BatchNorm, and finds buffers
/// as the first found them. Its own writes to them are undone, so running statistics move once. It
/// may be ended early, by an exception that the function must let pass.
///
/// The function and the inputs are copied. Whatever they refer to must live until backward.
template <typename Function, typename... Inputs>
auto recompute(Function&& function, Inputs&&... inputs) {
  auto callable = detail::hold_function(std::forward<Function>(function));
  std::tuple<std::decay_t<Inputs>...> arguments(std::forward<Inputs>(inputs)...);
  if (!at::GradMode::is_enabled()) return std::apply(callable, arguments);

  // Autograd keeps the tensors, so that an outer recompute() can drop them too.
  auto hollow = arguments;
  std::vector<at::Tensor> tensors;
  detail::for_each_tensor(hollow, [&](at::Tensor& t) { tensors.push_back(std::exchange(t, {})); });
  // The copy is taken before the first run, which may change a callable's own state.
  const detail::RecomputeScope scope(tensors, [callable, hollow](const auto& saved) {
    auto again = callable;
    auto filled = hollow;
    size_t next = 0;
    detail::for_each_tensor(filled, [&](at::Tensor& t) { t = saved[next++]; });
    std::apply(again, filled);
  });
  return std::apply(callable, arguments);
}

}  // namespace torchrig
#pragma GCC visibility pop
