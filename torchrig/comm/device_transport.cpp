#include "torchrig/comm/device_transport.h"

#include <ATen/ATen.h>
#include <c10/core/DeviceGuard.h>

#include "torchrig/core/tensors.h"
#include "torchrig/core/text.h"
#include "torchrig/core/threads.h"
#include "torchrig/core/warnings.h"

namespace torchrig::detail {

DeviceTransport::DeviceTransport(BackendSpec spec, at::Device device, const Watch& team,
                                 Waiter& waiter)
    : C10dTransport(std::move(spec)), device_(device), team_(team) {
  // Left alone, NCCL connects in its first collective, where nobody watches, and where it would
  // wait for the other communicators' kernels. Its rings and trees would wait for their first use.
  if (device.is_cuda()) ::setenv("NCCL_RUNTIME_CONNECT", "0", /*overwrite=*/0);
  connect(
      [device](const BackendSpec& own) {
        const c10::DeviceGuard on_device(device);
        BackendPtr backend = make_device_backend(own, device);
        backend->eagerConnectSingleDevice(device);
        return backend;
      },
      "The ranks' devices could not be connected: ",
      "Each rank needs a GPU of its own, and should see the others of its host. NCCL_DEBUG=INFO "
      "shows more, and NCCL_SOCKET_IFNAME names "
      "the network.",
      waiter);
  watch_ = std::make_unique<DeviceWatch>(team.another(next_spec().store), device);
}

DeviceTransport::~DeviceTransport() {
  const bool is_clean = std::uncaught_exceptions() <= exceptions_at_start_ && !team_.has_failed();
  // An abort ends queued collectives early, and the kernels behind them would use what is there.
  // But after an exception, the other ranks may never come.
  if (is_clean) {
    watch_->wait_for_all();
  } else if (!watch_->wait_for_all(std::chrono::seconds(team_.has_failed() ? 0 : 10))) {
    warn(
        "Collectives on the device were cut short, so the last steps' weights may be wrong. Resume "
        "from a checkpoint.");
  }
  watch_.reset();
  // The program may have kept it, through process_group().
  if (is_clean && backend_.use_count() > 1) return;
  // Both calls can wait for ranks that will never make theirs.
  start_abandonable([backend = std::move(backend_), device = device_, is_clean] {
    const c10::DeviceGuard on_device(device);
    is_clean ? backend->shutdown() : backend->abort();
  }).wait_for(std::chrono::seconds(10));
}

std::string DeviceTransport::name() const {
  return device_.is_cuda() ? "NCCL" : backend_->getBackendName();
}

void DeviceTransport::wait(const WorkPtr& work, Waiter& waiter) {
  try {
    work->wait();
  } catch (const std::exception& error) {
    waiter.connection_lost(reason(error));
  }
  watch_->add(work, waiter.call());
}

void DeviceTransport::all_gather(const at::Tensor& own, const at::Tensor& all, Waiter& waiter) {
  if (own.numel() == 0) return;
  at::Tensor from = flat_view(own).view(at::kByte);
  at::Tensor to = flat_view(all).view(at::kByte);
  wait(backend_->_allgather_base(to, from), waiter);
}

at::Tensor DeviceTransport::reduce_rows(at::Tensor sent, const Terms& terms, Reduce op,
                                        at::ScalarType dtype, Waiter& waiter) {
  // NCCL's minimum and maximum may drop a NaN.
  if (op == Reduce::Min || op == Reduce::Max)
    return C10dTransport::reduce_rows(std::move(sent), terms, op, dtype, waiter);
  if (op == Reduce::Mean) sent.div_(sent.size(0));
  at::Tensor sum = at::empty({sent.size(1)}, sent.options());
  wait(backend_->_reduce_scatter_base(sum, sent), waiter);
  return sum;
}

std::unique_ptr<Transport> DeviceTransport::open_channel(Waiter& waiter) {
  return std::make_unique<DeviceTransport>(next_spec(), device_, team_, waiter);
}

}  // namespace torchrig::detail
