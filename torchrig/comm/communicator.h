#pragma once

#include <functional>
#include <future>
#include <memory>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "torchrig/comm/transports/reduce_op.h"

namespace c10d {
class ProcessGroup;
}

namespace torchrig::detail {
class Team;
}

#pragma GCC visibility push(default)
namespace torchrig {

/// A call that is under way. Until wait() returns, its tensors must not be written, nor read if the
/// call writes them.
class [[nodiscard]] Pending {
 public:
  Pending(Pending&& other) noexcept;
  Pending& operator=(Pending&& other) noexcept;
  /// Waits, unless an exception is passing, and turns a failure into a warning.
  ~Pending();

  /// Returns what the blocking call returns, and throws what it throws.
  at::Tensor wait();
  /// Whether wait() would return at once.
  bool is_done() const;

 private:
  friend class Communicator;
  Pending(std::shared_future<at::Tensor> transfer, std::function<at::Tensor()> finish);

  std::shared_future<at::Tensor> transfer_;
  std::function<at::Tensor()> finish_;
};

/// Some ranks of a job, and the calls among them: all ranks for a World, and those of one colour
/// for the result of split(). Copies are handles to the same ranks, and keep the job alive.
///
/// All its ranks must call the same collectives in the same order, from one thread at a time.
/// Results are bit-identical on all. If a rank dies, falls behind by the time-out or makes another
/// call, the others throw an Error that says so. It calls ranks by their numbers in the world.
class Communicator {
 public:
  int rank() const;
  int size() const;
  /// Each rank's number in the world.
  const std::vector<int>& world_ranks() const;
  /// This process's number on its host, which is the same in every communicator.
  int local_rank() const;
  at::Device device() const;
  /// What carries this device's tensors: "shared memory", "Gloo", "NCCL", both of the first, or
  /// "none".
  std::string transport() const;

  /// The ranks that pass the same `color`, in their order here. It outlives the other ranks.
  [[nodiscard]] Communicator split(int64_t color) const;

  void barrier() const;

  /// In place, outside autograd. Each returns its argument. A NaN wins in Min and Max.
  at::Tensor all_reduce(const at::Tensor& tensor, Reduce op = Reduce::Sum) const;
  at::Tensor broadcast(const at::Tensor& tensor, int root = 0) const;

  /// These return new tensors, outside autograd, and need the same shape on all ranks.
  /// Reduces, cuts the result into size() equal parts along dimension 0, and returns this rank's.
  at::Tensor reduce_scatter(const at::Tensor& tensor, Reduce op = Reduce::Sum) const;
  /// All ranks' tensors, one after another along dimension 0.
  at::Tensor all_gather(const at::Tensor& tensor) const;
  /// Cuts as reduce_scatter() does. Part r goes to rank r, and part r of the result comes from it.
  at::Tensor all_to_all(const at::Tensor& tensor) const;

  /// Every rank's tensor, on every rank, outside autograd. Their shapes may differ.
  std::vector<at::Tensor> gather(const at::Tensor& tensor) const;

  /// Between two ranks, in the order of sending, outside autograd. send() may wait for the
  /// receiver. receive() fills and returns `tensor`, whose dtype and shape must be the sender's.
  void send(const at::Tensor& tensor, int to) const;
  at::Tensor receive(const at::Tensor& tensor, int from) const;

  /// The same calls, which return at once. Collectives run in the order of their starts, and a
  /// blocking one comes after all that were started. Messages run beside them and each other.
  Pending start_all_reduce(const at::Tensor& tensor, Reduce op = Reduce::Sum) const;
  Pending start_broadcast(const at::Tensor& tensor, int root = 0) const;
  Pending start_reduce_scatter(const at::Tensor& tensor, Reduce op = Reduce::Sum) const;
  Pending start_all_gather(const at::Tensor& tensor) const;
  Pending start_all_to_all(const at::Tensor& tensor) const;
  Pending start_send(const at::Tensor& tensor, int to) const;
  Pending start_receive(const at::Tensor& tensor, int from) const;

  /// These return new tensors, and are differentiable: a rank's gradient is that of the sum of all
  /// ranks' losses, so backward is a collective too. In concatenate, lengths along `dim` may
  /// differ.
  at::Tensor sum(const at::Tensor& tensor) const;
  at::Tensor mean(const at::Tensor& tensor) const;
  at::Tensor concatenate(const at::Tensor& tensor, int64_t dim = 0) const;

  /// c10d's own group, with Gloo and NCCL. Include <torch/csrc/distributed/c10d/ProcessGroup.hpp>.
  c10::intrusive_ptr<c10d::ProcessGroup> process_group() const;

  /// For torchrig's own use.
  const std::shared_ptr<detail::Team>& detail_team() const { return team_; }

 protected:
  explicit Communicator(std::shared_ptr<detail::Team> team) : team_(std::move(team)) {}

 private:
  Pending start(const at::Tensor& tensor, std::function<at::Tensor()> collective) const;

  std::shared_ptr<detail::Team> team_;
};

}  // namespace torchrig
#pragma GCC visibility pop
