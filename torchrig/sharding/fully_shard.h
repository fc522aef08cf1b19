#pragma once

#include <concepts>
#include <optional>
#include <string>
#include <vector>

#include "torchrig/parallel/ddp.h"

namespace torchrig::detail {
class ShardedModel;
}

#pragma GCC visibility push(default)
namespace torchrig {

struct FullyShardOptions {
  /// Submodules whose weights travel together, each as one block. Names may use `*`, as in
  /// "transformer.h.*". The other weights are cut into blocks by size.
  std::vector<std::string> blocks = {};
  /// The most bytes in such a block, unless one layer has more.
  int64_t block_bytes = 25 << 20;
  /// Whether CPU ranks of one host keep one copy of the weights, and gather nothing.
  bool share_memory = true;
  /// Whether the teams of one split() train one model. If not, each trains its own.
  bool replicate = true;
  /// Where the shares and the buffers go. By default, to the world's device.
  std::optional<at::Device> device = {};
  /// As in DdpOptions.
  bool sync_batch_norm = true;
  bool broadcast_buffers = true;
  bool compress_gradients = false;
};

namespace detail {

/// One call of fully_shard(). Collective.
class Sharding : Immovable {
 public:
  Sharding(const FullyShardOptions& options, const std::optional<Communicator>& ranks);
  ~Sharding();

  /// Until finish(), only the last few weights that this thread has touched are whole.
  void follow_construction();
  /// Null in a job of one.
  std::shared_ptr<ShardedModel> finish(const ModuleView& module);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// What holds on a thread during a call through the wrapper. Its end waits for the other ranks.
class ShardedScope : Immovable {
 public:
  using State = ShardedModel;

  explicit ShardedScope(ShardedModel* model);
  ~ShardedScope() noexcept(false);

  /// Has it wait for the others even if this rank uses no weight.
  void count_as_call() const;

 private:
  struct Scopes;
  std::unique_ptr<Scopes> scopes_;
};

}  // namespace detail

/// While it lives, the module's fully sharded weights are whole on this rank, and any code may read
/// or write them. At its end all ranks take rank 0's weights, and the buffers that it has changed,
/// unless an exception is passing. All ranks open it and end it together.
class Gathered : detail::Immovable {
 public:
  [[nodiscard]] explicit Gathered(const ModuleView& module);
  ~Gathered() noexcept(false);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// A module of whose weights, gradients and optimizer state each rank keeps one share. It is called
/// as a Ddp is, but by all ranks together, in evaluation too. Its weights are there only for the
/// operators of such a call, for their backward, and in gather(). Its gradients are for
/// torchrig::Optimizer alone.
template <typename Impl>
class FullySharded : public detail::Wrapper<Impl, detail::ShardedScope> {
 public:
  FullySharded(const std::shared_ptr<Impl>& module, detail::Sharding& sharding)
      : detail::Wrapper<Impl, detail::ShardedScope>(module, sharding.finish(*module)) {}

  /// The whole module, or a part of it.
  [[nodiscard]] Gathered gather() const { return Gathered(this->module()); }
  [[nodiscard]] Gathered gather(const ModuleView& part) const { return Gathered(part); }

  /// Does nothing: no rank has room for whole gradients, so each backward() reduces.
  [[nodiscard]] NoSync no_sync(bool /*enabled*/ = true) const { return NoSync(nullptr); }
};

namespace detail {

template <typename Source>
auto shard_module(Source&& source, const FullyShardOptions& options,
                  const std::optional<Communicator>& ranks) {
  Sharding sharding(options, ranks);
  if constexpr (std::convertible_to<Source, ModuleView>) {
    return FullySharded(hold_module(std::forward<Source>(source)), sharding);
  } else {
    sharding.follow_construction();
    return FullySharded(hold_module(std::forward<Source>(source)()), sharding);
  }
}

}  // namespace detail

/// Cuts a module's weights into one share a rank, with rank 0's values, and gives all ranks its
/// buffers. All ranks call this, before they make the optimizer. In a world of one the wrapper only
/// forwards.
///
/// `source` is the module, or a function that builds and returns it. The weights are then cut as
/// the constructor goes on, so that no rank ever has them all.
template <typename Source>
[[nodiscard]] auto fully_shard(Source&& source, const FullyShardOptions& options = {}) {
  return detail::shard_module(std::forward<Source>(source), options, std::nullopt);
}

/// The same within each team of a split(), which must be of one size. Gradients are averaged over
/// all the teams.
template <typename Source>
[[nodiscard]] auto fully_shard(Source&& source, const Communicator& team,
                               const FullyShardOptions& options = {}) {
  return detail::shard_module(std::forward<Source>(source), options, team);
}

}  // namespace torchrig
#pragma GCC visibility pop
