#pragma once

#include <functional>
#include <future>
#include <memory>
#include <tuple>

#include "torchrig/core/scope.h"
#include "torchrig/module/module_view.h"
#include "torchrig/pool/plan.h"

namespace torchrig::detail {
struct PoolEntry;
}  // namespace torchrig::detail

#pragma GCC visibility push(default)
namespace torchrig {
namespace detail {

/// All of a handle that does not depend on the module's type.
class HandleCore {
 public:
  explicit HandleCore(std::shared_ptr<PoolEntry> entry) : entry_(std::move(entry)) {}

  /// Starts to load the model, if evicting idle models makes room. Returns whether it does.
  bool prefetch() const;
  /// Loads the model, and keeps it in memory until unpin() or evict().
  void pin() const;
  void unpin() const;
  /// Frees its memory, after any call that is running.
  void evict() const;
  /// Whether all of its weights are in memory.
  bool is_resident() const;

  /// The arena bytes that it takes.
  int64_t bytes() const;
  /// The order of use and the groups, which its first call learns unless a plan was given.
  LoadPlan plan() const;

 protected:
  void call(const std::function<void()>& body) const;
  void post(std::function<void()> task) const;
  /// Replaces what points into the model's weights with a copy.
  void detach(at::Tensor& tensor) const;
  void detach(c10::IValue& value) const;

  template <typename Value>
  void detach(Value& value) const {
    if constexpr (std::is_const_v<Value> || std::is_convertible_v<Value, std::string_view>) {
      return;
    } else if constexpr (requires { std::tuple_size<Value>::value; }) {
      std::apply([this](auto&... item) { (this->detach(item), ...); }, value);
    } else if constexpr (requires { value.has_value() && &*value; }) {
      if (value.has_value()) detach(*value);
    } else if constexpr (requires { &*value.begin(); }) {
      for (auto& item : value) detach(item);
    }
  }

 private:
  std::shared_ptr<PoolEntry> entry_;
};

}  // namespace detail

/// A model in a pool, which stays there while a copy of this handle lives. Any thread may call it.
/// Calls of one model take turns, and run in inference mode.
template <typename Impl>
class ModelHandle : public detail::HandleCore {
 public:
  ModelHandle(std::shared_ptr<detail::PoolEntry> entry, Impl& module)
      : HandleCore(std::move(entry)), module_(&module) {}

  /// The module's forward(), on this thread. It starts at once, while the weights arrive.
  template <typename... Args>
  auto operator()(Args&&... args) const {
    return run(
        [&](Impl& module) { return detail::call_forward(module, std::forward<Args>(args)...); });
  }
  auto operator()(std::initializer_list<c10::IValue> inputs) const
    requires std::same_as<Impl, torch::jit::Module>
  {
    return (*this)(torch::jit::Stack(inputs));
  }

  /// Any code that uses the module: `function(module)`. A weight, or a view of one, in the result
  /// is copied if it is a tensor, or in an IValue or a standard container. Anywhere else it stays
  /// a view, and using it while the model is out of memory is an error.
  template <typename Function>
  auto run(Function&& function) const {
    using Result = std::remove_cvref_t<std::invoke_result_t<Function, Impl&>>;
    if constexpr (std::is_void_v<Result>) {
      call([&] { function(*module_); });
    } else {
      std::optional<Result> result;
      call([&] { detach(result.emplace(function(*module_))); });
      return std::move(*result);  // NOLINT(bugprone-unchecked-optional-access)
    }
  }

  /// The module's forward(), on one of the pool's workers. The future has its result or exception.
  template <typename... Args>
  auto submit(Args... args) const {
    using Result = decltype((*this)(args...));
    auto promise = std::make_shared<std::promise<Result>>();
    post([self = *this, promise, args...]() mutable {
      try {
        if constexpr (std::is_void_v<Result>) {
          self(args...);
          promise->set_value();
        } else {
          promise->set_value(self(args...));
        }
      } catch (...) {
        promise->set_exception(std::current_exception());
      }
    });
    return promise->get_future();
  }

 private:
  Impl* module_;
};

}  // namespace torchrig
#pragma GCC visibility pop
