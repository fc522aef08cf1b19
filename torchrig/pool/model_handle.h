#pragma once

#include <atomic>
#include <functional>
#include <future>
#include <memory>
#include <tuple>

#include "torchrig/core/error.h"
#include "torchrig/core/scope.h"
#include "torchrig/exported/lora.h"
#include "torchrig/module/state_dict.h"
#include "torchrig/pool/plan.h"

namespace torchrig::detail {
struct PoolEntry;
class VariantSlot;
}  // namespace torchrig::detail

#pragma GCC visibility push(default)
namespace torchrig {

struct PoolStats {
  int64_t hits = 0;   ///< Calls whose model had its memory already.
  int64_t loads = 0;  ///< Times that a model was brought in, or streamed.
  int64_t evictions = 0;
  int64_t bytes_loaded = 0;
  /// A weight that several models share counts for each in equal parts.
  int64_t bytes_in_use = 0;
  int64_t waits = 0;  ///< Times that an operator waited for a weight.
  double wait_seconds = 0;
  int64_t preemptions = 0;   ///< Times that training stood still for a request.
  int64_t steps_redone = 0;  ///< Training steps that were unwound for their memory.
};

namespace detail {

/// All of a handle that does not depend on the module's type. For a variant, pin(), unpin(),
/// evict(), replace(), stats() and bytes() are about its own tensors, and not its base's.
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

  /// Gives the model other weights from its next call on, in place of any that it wrote itself. If
  /// they do not fit, it throws and nothing changes. It waits for no call, so a training step may
  /// use it. The tensors are copied to host memory.
  void replace(const std::filesystem::path& path, const LoadOptions& options = {}) const;
  void replace(const NamedTensors& tensors) const;

  /// This model's part of the pool's figures.
  PoolStats stats() const;
  /// The arena bytes that it takes.
  int64_t bytes() const;
  /// The order of use and the groups, which its first call learns unless a plan was given.
  LoadPlan plan() const;

 protected:
  friend std::shared_ptr<PoolEntry> entry_of(const HandleCore& handle) { return handle.entry_; }

  friend bool is_variant(const HandleCore& handle) { return handle.variant_ != nullptr; }
  HandleCore with_variant(const std::filesystem::path& path, const VariantOptions& options) const;
  /// With `rows`, each row of the batch gets the answer of its handle.
  void call(const std::function<void()>& body,
            const std::vector<const HandleCore*>& rows = {}) const;
  static void require_rows(const c10::IValue& input, size_t rows);
  void post(std::function<void()> task) const;
  static bool is_inside_call();
  /// Inside a call, throws unless a submitted one soon starts or ends. It may need this one's turn.
  void require_progress(const std::atomic<bool>& has_started) const;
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
  /// For a variant, its base's.
  std::shared_ptr<PoolEntry> entry_;
  std::shared_ptr<VariantSlot> variant_;
};

}  // namespace detail

/// A model in a pool, which stays there while a copy of this handle lives. Any thread may call it.
/// Calls of one model take turns unless it is `concurrent`, and run in inference mode.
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

  /// A method of an exported module, as a function that calls it through this handle.
  auto method(const std::string& name) const
    requires requires(Impl& module) { module.method(name); }
  {
    return [handle = *this, method = module_->method(name)](auto&&... args) {
      return handle.run(
          [&](Impl& /*module*/) { return method(std::forward<decltype(args)>(args)...); });
    };
  }

  /// Any code that uses the module: `function(module)`. A weight, or a view of one, in the result
  /// is copied if it is a tensor, or in an IValue or a standard container. Anywhere else it stays
  /// a view, and using it while the model is out of memory is an error.
  template <typename Function>
  auto run(Function&& function) const {
    return run_on({}, std::forward<Function>(function));
  }

  /// The module's forward(), on one of the pool's workers. The future has its result or exception.
  template <typename... Args>
  auto submit(Args... args) const {
    using Result = decltype((*this)(args...));
    auto promise = std::make_shared<std::promise<Result>>();
    auto has_started = std::make_shared<std::atomic<bool>>();
    post([self = *this, promise, has_started, args...]() mutable {
      const auto forward = [&](Impl& module) {
        *has_started = true;
        return detail::call_forward(module, args...);
      };
      try {
        if constexpr (std::is_void_v<Result>) {
          self.run(forward);
          promise->set_value();
        } else {
          promise->set_value(self.run(forward));
        }
      } catch (...) {
        promise->set_exception(std::current_exception());
      }
      *has_started = true;
    });
    if (!is_inside_call()) return promise->get_future();
    return std::async(std::launch::deferred, [self = *this, promise, has_started] {
      self.require_progress(*has_started);
      return promise->get_future().get();
    });
  }

 private:
  friend class ModelPool;
  template <typename Module, typename... Args>
  friend auto call_mixed(const std::vector<ModelHandle<Module>>& rows, Args&&... args);

  ModelHandle(HandleCore core, Impl& module) : HandleCore(std::move(core)), module_(&module) {}

  template <typename Function>
  auto run_on(const std::vector<const HandleCore*>& rows, Function&& function) const {
    using Result = std::remove_cvref_t<std::invoke_result_t<Function, Impl&>>;
    if constexpr (std::is_void_v<Result>) {
      call([&] { function(*module_); }, rows);
    } else {
      std::optional<Result> result;
      call([&] { detach(result.emplace(function(*module_))); }, rows);
      return std::move(*result);  // NOLINT(bugprone-unchecked-optional-access)
    }
  }

  Impl* module_;
};

/// One forward() of a base, in which row i of the inputs gets the answer of `rows[i]`: a variant of
/// that base, or the base itself. The base's products are done once. A head with fewer labels than
/// another has minus infinity for the rest.
///
/// An exported program's graph must prove that this is right. With another module the caller says
/// so: each layer that a variant changes must get the rows along its input's first dimension.
template <typename Module, typename... Args>
auto call_mixed(const std::vector<ModelHandle<Module>>& rows, Args&&... args) {
  if (rows.empty()) throw Error("call_mixed() needs a handle for each row, but was given none.");
  const auto check = [&](const auto& input) {
    if constexpr (requires { input.name.size() + input.value.isTensor(); }) {
      ModelHandle<Module>::require_rows(input.value, rows.size());
    } else if constexpr (std::is_convertible_v<decltype(input), at::Tensor> ||
                         std::is_same_v<decltype(input), const c10::IValue&>) {
      ModelHandle<Module>::require_rows(input, rows.size());
    }
  };
  (check(args), ...);
  std::vector<const detail::HandleCore*> cores;
  cores.reserve(rows.size());
  for (const ModelHandle<Module>& row : rows) cores.push_back(&row);
  return rows[0].run_on(cores, [&](Module& module) {
    return detail::call_forward(module, std::forward<Args>(args)...);
  });
}

}  // namespace torchrig
#pragma GCC visibility pop
