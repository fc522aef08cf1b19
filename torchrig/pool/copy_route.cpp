#include "torchrig/pool/copy_route.h"

#include <cstring>

#include <ATen/ATen.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "torchrig/core/tensors.h"

namespace torchrig::detail {
namespace {

c10::Stream current_stream(at::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

Fence fence_on(const c10::Stream& stream) {
  auto fence = std::make_shared<c10::Event>(stream.device_type());
  fence->record(stream);
  return fence;
}

}  // namespace

CopyRoute::CopyRoute(at::Device device, const PoolHooks& hooks)
    : pinned_(!device.is_cpu()), copy_(hooks.copy) {
  const at::Device streams = hooks.stream_device.value_or(device);
  if (streams.is_cpu()) return;
  copies_ = c10::impl::VirtualGuardImpl(streams.type()).getNewStream(streams);
  if (!copy_)
    copy_ = [](const at::Tensor& to, const at::Tensor& from) {
      to.copy_(from, /*non_blocking=*/true);
    };
  // The allocator may hand the arena memory that the compute stream is still using.
  copies_wait_for(after_compute());
}

CopyRoute::~CopyRoute() {
  wait_on_host(after_copies());
}

void CopyRoute::fill(const at::Tensor& to, const std::function<void(std::span<std::byte>)>& read) {
  if (is_direct()) {
    read(bytes_of(to));
    return;
  }
  Staging& staging = staging_[next_staging_++ % staging_.size()];
  wait_on_host(staging.in_use);
  if (!staging.memory.defined() || staging.memory.numel() < to.numel()) {
    staging.memory = at::empty({to.numel()}, at::dtype(at::kByte).pinned_memory(pinned_));
  }
  const at::Tensor host = staging.memory.narrow(0, 0, to.numel());
  read(bytes_of(host));
  copy(to, host);
  staging.in_use = after_copies();
}

void CopyRoute::copy(const at::Tensor& to, const at::Tensor& host) {
  if (!copies_) {
    std::memcpy(to.data_ptr(), host.data_ptr(), host.nbytes());
    return;
  }
  const c10::StreamGuard on_copy_stream(*copies_);
  copy_(to, host);
}

std::optional<c10::Stream> CopyRoute::compute_stream() const {
  return copies_ ? std::optional(current_stream(copies_->device())) : std::nullopt;
}

Fence CopyRoute::after_copies() const {
  return copies_ ? fence_on(*copies_) : nullptr;
}

Fence CopyRoute::after_compute() const {
  return copies_ ? fence_on(current_stream(copies_->device())) : nullptr;
}

void CopyRoute::copies_wait_for(const Fence& fence) const {
  if (fence && copies_) fence->block(*copies_);
}

void CopyRoute::compute_waits_for(const Fence& fence) const {
  if (fence && copies_) fence->block(current_stream(copies_->device()));
}

void wait_on_host(const Fence& fence) {
  if (fence) fence->synchronize();
}

}  // namespace torchrig::detail
