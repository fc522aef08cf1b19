#include "torchrig/pool/copy_route.h"

#include <cstring>

#include <ATen/ATen.h>
#include <c10/core/StreamGuard.h>

#include "torchrig/core/tensors.h"

namespace torchrig::detail {

CopyRoute::CopyRoute(at::Device device) {
  if (device.is_cpu()) return;
  copies_ = new_stream(device);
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
  const c10::DeviceGuard for_pinning(to.device());
  Staging& staging = staging_[next_staging_++ % staging_.size()];
  wait_on_host(staging.in_use);
  if (!staging.memory.defined() || staging.memory.numel() < to.numel()) {
    staging.memory = at::empty({to.numel()}, at::dtype(at::kByte).pinned_memory(true));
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
  to.copy_(host, /*non_blocking=*/true);
}

std::optional<c10::Stream> CopyRoute::compute_stream() const {
  return copies_ ? std::optional(current_stream(copies_->device())) : std::nullopt;
}

Event CopyRoute::after_copies() const {
  return copies_ ? record_event(*copies_) : nullptr;
}

Event CopyRoute::after_compute() const {
  return copies_ ? record_event(current_stream(copies_->device())) : nullptr;
}

void CopyRoute::copies_wait_for(const Event& event) const {
  if (copies_) order_after(event, *copies_);
}

void CopyRoute::compute_waits_for(const Event& event) const {
  if (copies_) order_after(event, current_stream(copies_->device()));
}

}  // namespace torchrig::detail
