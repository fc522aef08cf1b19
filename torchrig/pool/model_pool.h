#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "torchrig/module/state_dict.h"
#include "torchrig/pool/model_handle.h"
#include "torchrig/pool/training_task.h"

namespace torchrig::detail {
struct PoolHooks;
class Executor;
}  // namespace torchrig::detail

#pragma GCC visibility push(default)
namespace torchrig {

struct PoolOptions {
  at::Device device = at::kCPU;
  /// The size of the arena that holds all weights.
  int64_t capacity_bytes = 0;
  /// Threads for ModelHandle::submit().
  int workers = 1;
  /// On the CPU, whether weights that are in the page cache are used where they are, through a
  /// mapping, and not copied. They still count against the capacity. This needs 64-byte alignment
  /// in the file, as in packs, and the file must then not be rewritten in place.
  bool map_cached_files = false;
  /// Where to write a timeline of copies, waits and compute, for Perfetto.
  std::filesystem::path timeline = {};
};

struct ModelOptions {
  /// For errors and the timeline. By default the file's name, or else the module's class.
  std::string name = {};
  /// Whether a call starts before its weights are there. Turn it off for a module that reads
  /// weights outside any operator, or on threads of its own: that is otherwise an error.
  bool pipelined = true;
  /// Whether the file is read once into host memory, which is pinned for a GPU.
  bool keep_in_host_memory = false;
  /// A saved plan, so that the first call need not learn one.
  std::optional<LoadPlan> plan = {};
  LoadOptions load = {};
  /// Whether several threads may run it at once, while it is wholly in memory.
  bool concurrent = false;
};

/// Serves more models than fit on a device. Their weights share one arena; the least recently used
/// model makes room, and one that is larger than the arena streams through it. Thread-safe.
class ModelPool : detail::Immovable {
 public:
  explicit ModelPool(const PoolOptions& options);
  ModelPool(const PoolOptions& options, const detail::PoolHooks& hooks);
  /// Waits for submitted calls. Handles keep the arena alive.
  ~ModelPool();

  /// Takes the module's weights away, and puts it in eval mode. They come back from `path`, which
  /// is anything that load() reads. With an empty path they are kept in host memory, and the
  /// module has them back when the last handle goes.
  template <typename Module>
  auto add(Module&& module, const std::filesystem::path& path = {},
           const ModelOptions& options = {}) {
    const auto shared = detail::hold_module(std::forward<Module>(module));
    return ModelHandle(add_entry(*shared, shared, path, options), *shared);
  }

  /// A model that is `base` but for what `path` has: a folder with a LoRA adapter, or a file with
  /// some replaced tensors. Only those take memory of their own. If the base gets other weights,
  /// its calls throw, unless it is to follow them.
  template <typename Impl>
  ModelHandle<Impl> add_variant(const ModelHandle<Impl>& base, const std::filesystem::path& path,
                                const VariantOptions& options = {}) {
    require_own(base);
    return {base.with_variant(path, options), *base.module_};
  }

  /// Trains a module that is not in the pool, in the background. One task at a time.
  [[nodiscard]] TrainingTask train(const ModuleView& module, std::function<void(int64_t)> step,
                                   const TrainingOptions& options = {});

  /// The same for the parameters that a pooled module has got since it was added, such as an
  /// adapter's. Its own weights are pinned meanwhile, and the steps may use it directly.
  [[nodiscard]] TrainingTask train(const detail::HandleCore& model,
                                   std::function<void(int64_t)> step,
                                   const TrainingOptions& options = {});

  PoolStats stats() const;

 private:
  void require_own(const detail::HandleCore& model) const;
  std::shared_ptr<detail::PoolEntry> add_entry(const ModuleView& module,
                                               std::shared_ptr<void> owner,
                                               const std::filesystem::path& path,
                                               const ModelOptions& options);

  std::shared_ptr<detail::Pool> pool_;
  std::shared_ptr<detail::Executor> executor_;
};

}  // namespace torchrig
#pragma GCC visibility pop
