#include "torchrig/core/streams.h"

#include <ATen/ATen.h>
#include <ATen/DeviceAccelerator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace torchrig::detail {

bool has_streams(at::Device device) {
  return at::accelerator::isAccelerator(device.type());
}

c10::Stream current_stream(at::Device device) {
  const c10::impl::VirtualGuardImpl streams(device.type());
  return streams.getStream(device.has_index() ? device : streams.getDevice());
}

c10::Stream new_stream(at::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getNewStream(current_stream(device).device());
}

// CUDA's events end by choosing the thread's device anew, which opens it. A guard does not, so with
// one a new thread never opens device 0.
bool has_failed(at::Device device) try {
  if (has_streams(device)) current_stream(device).query();
  return false;
} catch (const c10::Error&) {
  return true;
}

Event record_event(const c10::Stream& stream) {
  const c10::DeviceGuard on_device(stream.device());
  Event event(new c10::Event(stream.device_type()), [device = stream.device()](c10::Event* raw) {
    const c10::DeviceGuard again(device);
    delete raw;
  });
  event->record(stream);
  return event;
}

void order_after(const Event& event, const c10::Stream& stream) {
  if (!event) return;
  const c10::DeviceGuard on_device(stream.device());
  event->block(stream);
}

void wait_on_host(const Event& event) {
  if (event) event->synchronize();
}

void take_over(const Event& made, at::TensorList tensors) {
  if (tensors.empty()) return;
  const c10::Stream stream = current_stream(tensors[0].device());
  order_after(made, stream);
  for (const at::Tensor& tensor : tensors) tensor.record_stream(stream);
}

at::Tensor send_to(at::Device device, const at::Tensor& host) {
  if (!has_streams(device)) return host.to(device);
  // LibTorch reuses the pinned memory only once the copy has ended.
  const at::Tensor pinned = at::empty_like(host, host.options().pinned_memory(true)).copy_(host);
  return pinned.to(device, /*non_blocking=*/true);
}

at::Tensor scalar_on(at::Device device, const at::Tensor& scalar) {
  if (!scalar.is_cpu() || device.is_cpu()) return scalar.to(device);
  return at::full({}, scalar.item(), scalar.options().device(device));
}

LateCopy::LateCopy(const at::Tensor& tensor) {
  const bool is_late = has_streams(tensor.device());
  host_ = tensor.to(at::kCPU, /*non_blocking=*/is_late);
  if (is_late) arrival_ = record_event(current_stream(tensor.device()));
}

const at::Tensor& LateCopy::get() const {
  if (!has_arrived()) wait_on_host(arrival_);
  return host_;
}

ThreadDevice::ThreadDevice() {
  if (at::accelerator::deviceCount() > 1) index_ = at::accelerator::getDeviceIndex();
}

void ThreadDevice::apply_to_this_thread() const {
  // Choosing a device opens it, which a job on the CPU must not do.
  if (index_ != 0) at::accelerator::setDeviceIndex(index_);
}

}  // namespace torchrig::detail
