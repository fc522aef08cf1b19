#pragma once

#include "torchrig/comm/transports/c10d_backends.h"
#include "torchrig/comm/transports/transport.h"

namespace torchrig::detail {

/// Gloo for the CPU, or NCCL for CUDA. NCCL's calls only order the current stream behind them.
class C10dTransport : public Transport {
 public:
  /// Collective.
  C10dTransport(BackendSpec spec, at::DeviceType device, Waiter& waiter);
  ~C10dTransport() override;

  const BackendPtr& backend() const { return backend_; }
  const c10::intrusive_ptr<c10d::Store>& store() const { return spec_.store; }
  /// The same ranks, with keys of their own in the store. Every rank must ask equally often.
  BackendSpec next_spec();

  std::string name() const override;
  void all_reduce(at::TensorList tensors, Reduce op, Waiter& waiter) override;
  void broadcast(at::TensorList tensors, int root, Waiter& waiter) override;
  void all_gather(const at::Tensor& own, const at::Tensor& all, Waiter& waiter) override;
  void all_to_all(const at::Tensor& sent, const at::Tensor& received, Waiter& waiter) override;
  void reduce_scatter(at::TensorList tensors, Reduction how, const ChunkVisitor& visit,
                      Waiter& waiter) override;
  void all_gather_shards(at::TensorList tensors, const ChunkVisitor& visit,
                         Waiter& waiter) override;
  void agree(Waiter& waiter) override;
  std::unique_ptr<Transport> open_channel(Waiter& waiter) override;
  Completion start_sum(const at::Tensor& tensor, bool compress) override;

  /// Whether one rank has a term for another's shard. Each has one for its own.
  using HasTerm = std::function<bool(int from, int to)>;
  /// As reduce_scatter(), over those terms alone.
  void reduce_terms(at::TensorList tensors, Reduction how, const HasTerm& has_term,
                    const ChunkVisitor& visit, Waiter& waiter);

 private:
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;

  WorkPtr start_all_reduce(const at::Tensor& tensor, Reduce op);
  void wait(const WorkPtr& work, Waiter& waiter) const;
  void reduce_batch(at::TensorList batch, Reduction how, const HasTerm& has_term, Waiter& waiter);
  void gather_batch(at::TensorList batch, Waiter& waiter);
  void show_own_shards(at::TensorList tensors, const ChunkVisitor& visit) const;

  BackendSpec spec_;
  at::DeviceType device_;
  BackendPtr backend_;
  int children_ = 0;
  /// Calls that were started and have not been seen to end.
  mutable int unfinished_ = 0;
};

}  // namespace torchrig::detail
