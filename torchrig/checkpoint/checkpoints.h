#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "torchrig/checkpoint/checkpoint_part.h"
#include "torchrig/core/scope.h"

#pragma GCC visibility push(default)
namespace torchrig {

struct CheckpointOptions {
  /// How many checkpoints stay; 0 keeps all.
  int keep = 3;
  /// Whether save() returns after a copy in memory, which is kept for the next save.
  bool background = false;
  /// Whether SIGTERM, in place of ending the process, makes save_if_terminated() save.
  bool save_on_sigterm = false;
  /// The ranks that save together, into a folder of their own. By default the world.
  std::optional<Communicator> communicator = {};
};

/// Saves and restores a run, so that it goes on bit for bit. All ranks make the same calls. Rank 0
/// writes; all ranks read, so several hosts need a shared file system. Gradients are not saved:
/// save after step().
class Checkpoints : detail::Immovable {
 public:
  /// The parts are any number of modules, optimizers, loaders and schedulers, which must outlive
  /// this. The generators of every rank are always saved.
  template <typename... Parts>
  explicit Checkpoints(const std::filesystem::path& folder, Parts&... parts)
    requires(requires { detail::checkpoint_part(parts); } && ...)
      : Checkpoints(folder, CheckpointOptions(), parts...) {}

  template <typename... Parts>
  Checkpoints(const std::filesystem::path& folder, const CheckpointOptions& options,
              Parts&... parts)
      : state_(open(folder, options, {detail::checkpoint_part(parts)...})) {}

  /// Waits for a background save, and warns if it failed.
  ~Checkpoints();

  /// Adds a value of your own, which each rank saves for itself: a number, a bool, a string, a
  /// tensor or a vector of these. It must outlive this.
  template <typename Value>
  void track(const std::string& name, Value& value) {
    track_variable(
        name, [&value] { return to_value(value); },
        [&value](const c10::IValue& saved) { from_value(saved, value); });
  }
  void track(const std::string& name, std::function<c10::IValue()> get,
             std::function<void(const c10::IValue&)> set);

  /// Restores the newest whole checkpoint. Returns false if the folder has none. If it throws,
  /// which it does on all ranks, the run is as it was.
  bool resume();

  /// Writes a checkpoint atomically. Throws on all ranks if it fails, or an earlier one did.
  void save();

  /// Waits for a background save, and throws on all ranks if it failed.
  void wait();

  /// Call after each step. If any rank has had SIGTERM, all save and return true: end the program.
  [[nodiscard]] bool save_if_terminated();

 private:
  struct State;
  static std::shared_ptr<State> open(const std::filesystem::path& folder,
                                     const CheckpointOptions& options,
                                     std::vector<detail::CheckpointPart> parts);

  template <typename Value>
  static c10::IValue to_value(const Value& value) {
    if constexpr (std::is_integral_v<Value> && !std::is_same_v<Value, bool>) {
      return static_cast<int64_t>(value);
    } else if constexpr (std::is_floating_point_v<Value>) {
      return static_cast<double>(value);
    } else if constexpr (requires(Value list) { list.emplace_back(); }) {
      c10::impl::GenericList list(c10::AnyType::get());
      for (const typename Value::value_type& item : value) list.push_back(to_value(item));
      return list;
    } else {
      return value;
    }
  }

  template <typename Value>
  static void from_value(const c10::IValue& saved, Value& value) {
    if constexpr (std::is_arithmetic_v<Value>) {
      value = static_cast<Value>(
          saved.to<std::conditional_t<
              std::is_same_v<Value, bool>, bool,
              std::conditional_t<std::is_integral_v<Value>, int64_t, double>>>());
    } else if constexpr (std::is_same_v<Value, at::Tensor>) {
      value = saved.isNone() ? at::Tensor() : saved.toTensor();
    } else if constexpr (requires { value.emplace_back(); }) {
      value.resize(saved.toListRef().size());
      for (size_t i = 0; i < value.size(); ++i) from_value(saved.toListRef()[i], value[i]);
    } else {
      value = saved.to<Value>();
    }
  }

  /// `set` only assigns, so it can be tried out.
  void track_variable(const std::string& name, std::function<c10::IValue()> get,
                      std::function<void(const c10::IValue&)> set);

  std::shared_ptr<State> state_;
};

}  // namespace torchrig
#pragma GCC visibility pop
