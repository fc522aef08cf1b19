#pragma once

#include "torchrig/comm/device_watch.h"
#include "torchrig/comm/transports/c10d_transport.h"

namespace torchrig::detail {

/// NCCL, or another backend that only queues work. A call orders the current stream behind that
/// work and returns, and a DeviceWatch sees to its end.
class DeviceTransport : public C10dTransport {
 public:
  /// Connects. Collective. `team` is the Watch of the same ranks, and must outlive this.
  DeviceTransport(BackendSpec spec, at::Device device, const Watch& team, Waiter& waiter);
  /// Lets the queued work end and shuts the backend down, or after a failure aborts it.
  ~DeviceTransport() override;

  std::string name() const override;
  void all_gather(const at::Tensor& own, const at::Tensor& all, Waiter& waiter) override;
  std::unique_ptr<Transport> open_channel(Waiter& waiter) override;

 private:
  WorkPtr started(WorkPtr work) override { return work; }
  void wait(const WorkPtr& work, Waiter& waiter) override;
  size_t batch_bytes() const override { return 64 << 20; }
  bool goes_in_place(const at::Tensor& /*tensor*/) const override { return false; }
  at::Tensor reduce_rows(at::Tensor sent, const Terms& terms, Reduce op, at::ScalarType dtype,
                         Waiter& waiter) override;

  at::Device device_;
  const Watch& team_;
  std::unique_ptr<DeviceWatch> watch_;
  int exceptions_at_start_ = std::uncaught_exceptions();
};

}  // namespace torchrig::detail
