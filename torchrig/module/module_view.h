#pragma once

#include <concepts>
#include <memory>
#include <optional>
#include <string>

#include <torch/csrc/jit/api/module.h>
#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#pragma GCC visibility push(default)
namespace torchrig {

/// Any kind of module: a ModuleHolder, a shared_ptr, a torch::nn::Module (on the stack too) or a
/// TorchScript module. It converts implicitly, and does not keep a torch::nn::Module alive.
class ModuleView {
 public:
  ModuleView(const torch::nn::Module& module) : ModuleView(&module) {}
  ModuleView(const torch::nn::Module* module);
  ModuleView(const torch::jit::Module& module) : script_(module) {}
  template <std::derived_from<torch::nn::Module> Impl>
  ModuleView(const std::shared_ptr<Impl>& module) : ModuleView(module.get()) {}
  template <typename Impl>
  ModuleView(const torch::nn::ModuleHolder<Impl>& holder)
      : ModuleView(holder.is_empty() ? nullptr : holder.get()) {}

  /// Null for a TorchScript module.
  torch::nn::Module* native() const { return native_; }
  /// Null for a torch::nn::Module.
  const torch::jit::Module* script() const { return script_ ? &*script_ : nullptr; }

  /// The same for all views of one module.
  const void* identity() const;
  /// The class's name as Python would give it, such as "Linear".
  std::string type_name() const;
  bool is_training() const;

  bool operator==(const ModuleView& other) const { return identity() == other.identity(); }

 private:
  torch::nn::Module* native_ = nullptr;
  std::optional<torch::jit::Module> script_;
};

namespace detail {

/// The concrete module behind any of the forms that ModuleView takes, kept alive if it can be.
template <typename Module>
auto hold_module(Module&& module) {
  using Plain = std::remove_cvref_t<Module>;
  static_cast<void>(ModuleView(module));  // Rejects null.
  if constexpr (std::derived_from<Plain, torch::jit::Module>) {
    return std::make_shared<torch::jit::Module>(module);
  } else if constexpr (std::derived_from<Plain, torch::nn::Module>) {
    static_assert(std::is_lvalue_reference_v<Module>, "A temporary module would not live on");
    return std::shared_ptr<std::remove_reference_t<Module>>(module.weak_from_this().lock(),
                                                            &module);
  } else if constexpr (std::is_pointer_v<Plain>) {
    return hold_module(*module);
  } else if constexpr (requires { module.ptr(); }) {
    return module.ptr();
  } else {
    return Plain(module);
  }
}

/// Calls `forward`. A TorchScript module takes its inputs one by one, or as one vector.
template <typename Impl, typename... Args>
decltype(auto) call_forward(Impl& module, Args&&... args) {
  if constexpr (!std::same_as<Impl, torch::jit::Module> ||
                (sizeof...(Args) == 1 &&
                 (std::same_as<std::remove_cvref_t<Args>, torch::jit::Stack> && ...))) {
    return module.forward(std::forward<Args>(args)...);
  } else {
    return module.forward({c10::IValue(std::forward<Args>(args))...});
  }
}

}  // namespace detail
}  // namespace torchrig
#pragma GCC visibility pop
