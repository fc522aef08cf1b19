#pragma once

#include "torchrig/distributed/backends/c10d_backends.h"
#include "torchrig/distributed/backends/transport.h"

namespace torchrig::detail {

/// Gloo for the CPU, or NCCL for CUDA. NCCL's calls only order the current stream behind them.
class C10dTransport : public Transport {
 public:
  C10dTransport(GroupSpec spec, at::DeviceType device, Waiter& waiter);
  ~C10dTransport() override;

  const BackendPtr& backend() const { return backend_; }
  const c10::intrusive_ptr<c10d::Store>& store() const { return spec_.store; }
  /// The same ranks, with keys of their own in the store. Every rank must ask equally often.
  GroupSpec next_spec();

  std::string name() const override;
  void all_reduce(at::TensorList tensors, Reduce op, Waiter& waiter) override;
  void broadcast(at::TensorList tensors, int root, Waiter& waiter) override;
  void all_gather(const at::Tensor& own, const at::Tensor& all, Waiter& waiter) override;
  void exchange_shares(at::TensorList reduced, at::TensorList gathered, bool compress,
                       const ShareVisitor& visit, Waiter& waiter) override;
  void agree(Waiter& waiter) override;
  std::unique_ptr<Transport> open_channel(Waiter& waiter) override;
  Completion start_sum(const at::Tensor& tensor, bool compress) override;

 private:
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;

  WorkPtr start_all_reduce(const at::Tensor& tensor, Reduce op);
  void wait(const WorkPtr& work, Waiter& waiter) const;
  void reduce_shares(at::TensorList batch, bool compress, Waiter& waiter);
  void gather_shares(at::TensorList batch, Waiter& waiter);

  GroupSpec spec_;
  at::DeviceType device_;
  BackendPtr backend_;
  int children_ = 0;
  mutable int unfinished_ = 0;
};

}  // namespace torchrig::detail
