#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "torchrig/checkpoint/checkpoint_info.h"
#include "torchrig/checkpoint/checkpoint_part.h"
#include "torchrig/core/scope.h"

#pragma GCC visibility push(default)
namespace torchrig {

/// Which checkpoints stay beside the newest.
struct KeepBest {
  /// A name among the metrics that save() is given. If it is empty, none is the best.
  std::string metric = {};
  bool higher_is_better = false;
  int keep = 1;
};

struct CheckpointOptions {
  /// How many of the newest checkpoints stay; 0 keeps all. A run prunes only its own line: what it
  /// saved, and what it resumed.
  int keep = 3;
  /// Whether save() returns after a copy in memory, which is kept for the next save.
  bool background = false;
  /// Whether SIGTERM, in place of ending the process, makes save_if_terminated() save.
  bool save_on_sigterm = false;
  /// The ranks that save together, into a folder of their own. By default the world.
  std::optional<Communicator> communicator = {};
  KeepBest best = {};
  /// Whether tensors that have the same contents as in the previous checkpoint share its files,
  /// through hard links. A module is then in several files, under model.safetensors.index.json.
  bool share_unchanged = false;
};

/// Saves and restores a run, so that it goes on bit for bit. All ranks make the same calls. Each
/// reads the folder, so several hosts need a shared file system. Gradients are not saved: save
/// after step().
class Checkpoints : detail::Immovable {
 public:
  /// The parts are any number of modules, optimizers, loaders, schedulers and Emas, which must
  /// outlive this. They are named by their kinds and their order: "model", "model2", "optimizer".
  /// The generators of every rank are always saved.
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

  /// Adds a part under a name. If the checkpoint to resume is from before it was added, it stays as
  /// it is, with a warning; an Ema then starts from the resumed weights.
  template <typename Part>
  void add(const std::string& name, Part& part) {
    add_part(name, detail::checkpoint_part(part));
  }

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

  /// The same from that checkpoint, which may be another run's. Later saves are the newest.
  void resume_from(const std::filesystem::path& checkpoint);
  /// Restores only the modules and the Emas.
  void load_weights(const std::filesystem::path& checkpoint);

  /// Writes a checkpoint atomically. Throws on all ranks if it fails, or an earlier one did.
  void save();
  /// The same, with rank 0's `metrics` in the manifest.
  void save(const std::map<std::string, double>& metrics);

  /// The line's best whole checkpoint by CheckpointOptions::best, if any has that metric. Of equal
  /// ones it is the oldest. It first waits for a background save.
  std::optional<CheckpointInfo> best();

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

  void add_part(const std::string& name, detail::CheckpointPart part);
  /// `set` only assigns, so it can be tried out.
  void track_variable(const std::string& name, std::function<c10::IValue()> get,
                      std::function<void(const c10::IValue&)> set);

  std::shared_ptr<State> state_;
};

}  // namespace torchrig
#pragma GCC visibility pop
