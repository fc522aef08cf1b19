#pragma once

#include <memory>
#include <utility>

#include "torchrig/module/module_view.h"

#pragma GCC visibility push(default)
namespace torchrig::detail {

/// How a wrapper calls its module: within a `Scope`, which is made from the wrapper's state.
template <typename Impl, typename Scope>
class Wrapper {
 public:
  /// The module's forward(), with any arguments and result.
  template <typename... Args>
  decltype(auto) operator()(Args&&... args) const {
    return run(
        [&]() -> decltype(auto) { return call_forward(*module_, std::forward<Args>(args)...); });
  }
  decltype(auto) operator()(std::initializer_list<c10::IValue> inputs) const
    requires std::same_as<Impl, torch::jit::Module>
  {
    return (*this)(torch::jit::Stack(inputs));
  }
  template <typename... Args>
  decltype(auto) forward(Args&&... args) const {
    return (*this)(std::forward<Args>(args)...);
  }

  /// Any other method: `model->encode(x)`.
  auto operator->() const {
    struct Through {
      Scope scope;
      Impl* module;
      Impl* operator->() const { return module; }
    };
    return Through{Scope(state_.get()), module_.get()};
  }

  /// A method of an exported module, as a function that calls it through this wrapper.
  auto method(const std::string& name) const
    requires requires(Impl& module) { module.method(name); }
  {
    return [wrapper = *this, method = module_->method(name)](auto&&... args) {
      return wrapper.run([&] { return method(std::forward<decltype(args)>(args)...); });
    };
  }

  /// Any code that uses the module.
  template <typename Function>
  decltype(auto) run(Function&& function) const {
    const Scope scope(state_.get());
    // `->` also leads to parameters() and the like, which one rank may call alone.
    if constexpr (requires { scope.count_as_call(); }) scope.count_as_call();
    return std::forward<Function>(function)();
  }

  Impl& module() const { return *module_; }
  operator ModuleView() const { return *module_; }

 protected:
  Wrapper(std::shared_ptr<Impl> module, std::shared_ptr<typename Scope::State> state)
      : module_(std::move(module)), state_(std::move(state)) {}

  std::shared_ptr<Impl> module_;
  /// Null where the wrapper only forwards.
  std::shared_ptr<typename Scope::State> state_;
};

}  // namespace torchrig::detail
#pragma GCC visibility pop
