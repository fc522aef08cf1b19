#pragma once

#include <array>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "torchrig/distributed/reduce_op.h"

namespace torchrig::detail {

/// What a rank is doing, in a form that it can show the others.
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

/// The message for two ranks that are in different calls.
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
  /// Ends the job with a cause that is known.
  [[noreturn]] virtual void give_up(const std::string& message) = 0;
  /// Ends the job after a broken connection, to whom we do not know.
  [[noreturn]] virtual void connection_lost(const std::string& symptom) = 0;

 private:
  Call call_;
};

/// The part of a flat tensor that one rank owns in a sharded step.
struct Share {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  /// The size of the largest share.
  static int64_t stride(int64_t numel, int ranks);
  static Share of(int64_t numel, int rank, int ranks);
};

/// Moves tensors among the ranks. All tensors are on one device and fill their memory without
/// gaps, and every rank passes the same dtypes and sizes. Results are bit-identical on all ranks.
class Transport {
 public:
  /// Waits for the end of a reduction that was started earlier.
  using Completion = std::function<void(Waiter&)>;
  /// Is given ranges of this rank's shares, each with its tensor's index, once they are reduced.
  using ShareVisitor = std::function<void(const std::vector<std::pair<size_t, Share>>&)>;

  virtual ~Transport() = default;
  virtual std::string name() const = 0;

  virtual void all_reduce(at::TensorList tensors, Reduce op, Waiter& waiter) = 0;
  virtual void broadcast(at::TensorList tensors, int root, Waiter& waiter) = 0;
  /// `all` has one row for each rank.
  virtual void all_gather(const at::Tensor& own, const at::Tensor& all, Waiter& waiter) = 0;

  /// Leaves the mean in this rank's share of each of `reduced`, calls `visit`, and then sends this
  /// rank's share of each of `gathered` to all. Either list may be empty; if not, they are alike.
  /// With `compress`, the float32 of `reduced` crosses the network as bfloat16.
  virtual void exchange_shares(at::TensorList reduced, at::TensorList gathered, bool compress,
                               const ShareVisitor& visit, Waiter& waiter) = 0;

  /// Whether all_reduce_showing() works in pieces that are still in cache when it shows them.
  virtual bool shows_pieces() const { return false; }
  /// As all_reduce(). If shows_pieces(), `visit` sees every range once it has its result. Ranges
  /// start at multiples of 16, and come in order within each share.
  virtual void all_reduce_showing(at::TensorList tensors, Reduce op, const ShareVisitor& /*visit*/,
                                  Waiter& waiter) {
    all_reduce(tensors, op, waiter);
  }

  /// Returns once all ranks are in the same call, and gives up if they are in different ones.
  virtual void agree(Waiter& waiter) = 0;
  /// Whether every call does that anyway.
  virtual bool always_agrees() const { return false; }

  /// A transport to the same ranks whose calls are ordered apart from this one's, and that has
  /// start_sum(). Null where working in the background gains nothing. Collective.
  virtual std::unique_ptr<Transport> open_channel(Waiter& waiter) = 0;

  /// Starts to sum a tensor over the ranks. With `compress`, float32 crosses the network as
  /// bfloat16.
  virtual Completion start_sum(const at::Tensor& tensor, bool compress);
};

}  // namespace torchrig::detail
