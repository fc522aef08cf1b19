#pragma once

#include <array>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "torchrig/comm/transports/reduce_op.h"
#include "torchrig/comm/transports/shards.h"

namespace torchrig::detail {

/// What a rank is doing, in a form that it can show the others: plain bytes, with no pointers.
struct Call {
  Call() = default;
  /// `detail` is whatever else must agree, such as a root.
  explicit Call(std::string_view what, at::TensorList tensors = {}, int64_t detail = 0);

  std::array<char, 48> name = {};
  int64_t elements = 0;
  uint64_t signature = 0;
  at::ScalarType dtype = at::ScalarType::Undefined;

  std::string describe() const;
};

constexpr std::string_view kJoinCall = "join";
/// For ranks that are out of step, where a call has "fully sharded" in its name.
constexpr const char* kFullyShardedCure =
    "All ranks must call, evaluate, step, gather and save a fully sharded model together. If they "
    "take different branches, those may hold no collective, such as a synchronised BatchNorm. "
    "A function that builds one must run the same operators on all ranks.";

/// The message for two ranks, by their numbers in the world, that are in different calls.
std::string describe_mismatch(int rank, const std::string& call, int other_rank,
                              const std::string& other_call);

/// A rank's wait for one call. A transport tells it how the wait goes, and it decides when to
/// give up, and finds out why.
class Waiter {
 public:
  explicit Waiter(const Call& call) : call_(call) {}
  virtual ~Waiter() = default;
  const Call& call() const { return call_; }

  /// Called a few times a second. Throws to end the wait.
  virtual void still_waiting() = 0;
  /// Throws if another rank has said why the job has failed.
  virtual void look_for_cause() {}
  /// Ends the job with a cause that is known.
  [[noreturn]] virtual void give_up(const std::string& message) = 0;
  /// Ends the job after a broken connection, to whom we do not know.
  [[noreturn]] virtual void connection_lost(const std::string& symptom) = 0;

 private:
  Call call_;
};

/// How a reduce-scatter combines the ranks' values.
struct Reduction {
  Reduce op = Reduce::Sum;
  /// Whether float32 crosses a network as bfloat16.
  bool compress = false;
};

/// Moves tensors among the ranks of one team. All tensors of a call are on one device and fill
/// their memory without gaps, and every rank passes the same dtypes and sizes. Results are
/// bit-identical on all ranks. One thread calls it at a time, in the same order on all ranks.
class Transport {
 public:
  /// Waits for the end of a reduction that was started earlier.
  using Completion = std::function<void(Waiter&)>;

  virtual ~Transport() = default;
  virtual std::string name() const = 0;

  virtual void all_reduce(at::TensorList tensors, Reduce op, Waiter& waiter) = 0;
  virtual void broadcast(at::TensorList tensors, int root, Waiter& waiter) = 0;
  /// `all` has one row for each rank.
  virtual void all_gather(const at::Tensor& own, const at::Tensor& all, Waiter& waiter) = 0;

  /// Row r of `sent` goes to rank r, and row r of `received` comes from it. Both are contiguous.
  virtual void all_to_all(const at::Tensor& sent, const at::Tensor& received, Waiter& waiter) = 0;

  // The chunked forms work in place. See Note [Shards and chunks]. `visit` may be empty.

  /// Leaves the result in this rank's shard of each tensor, and shows those. The rest is scratch.
  virtual void reduce_scatter(at::TensorList tensors, Reduction how, const ChunkVisitor& visit,
                              Waiter& waiter) = 0;
  /// Shows this rank's shard of each tensor, and sends what is then there to all ranks.
  virtual void all_gather_shards(at::TensorList tensors, const ChunkVisitor& visit,
                                 Waiter& waiter) = 0;
  /// Both in turn, on two lists of like tensors, with one visit between them.
  virtual void reduce_scatter_then_gather(at::TensorList reduced, Reduction how,
                                          const ChunkVisitor& visit, at::TensorList gathered,
                                          Waiter& waiter);

  /// Whether all_reduce_showing() shows chunks, which are then still in cache.
  virtual bool shows_chunks() const { return false; }
  /// As all_reduce(). If shows_chunks(), `visit` sees the chunks of all ranks' shards.
  virtual void all_reduce_showing(at::TensorList tensors, Reduce op, const ChunkVisitor& /*visit*/,
                                  Waiter& waiter) {
    all_reduce(tensors, op, waiter);
  }

  /// Returns once all ranks are in the same call, and gives up if they are in different ones.
  virtual void agree(Waiter& waiter) = 0;
  /// Whether every call does that anyway.
  virtual bool always_agrees() const { return false; }
  /// Whether all ranks have been shown to share memory.
  virtual bool is_within_host() const { return false; }

  /// A transport to the same ranks whose calls are ordered apart from this one's, and that has
  /// start_sum(). Null where working in the background gains nothing. Collective.
  virtual std::unique_ptr<Transport> open_channel(Waiter& waiter) = 0;

  /// Starts to sum a tensor over the ranks. With `compress`, float32 crosses the network as
  /// bfloat16.
  virtual Completion start_sum(const at::Tensor& tensor, bool compress);
};

}  // namespace torchrig::detail
