#include "torchrig/sharding/comm_stream.h"

#include <c10/core/StreamGuard.h>

#include "torchrig/core/warnings.h"

namespace torchrig::detail {

CommStream::~CommStream() {
  try {
    for (const Transfer& transfer : open_) {
      if (transfer.on_device) order_after(transfer.on_device, current_stream(transfer.device));
    }
  } catch (const std::exception& error) {
    warn("A transfer of weights was left unfinished. " + reason(error));
  }
}

CommStream::Number CommStream::start(const Call& call, at::Device device, Body body) {
  if (device.is_cpu()) {
    open_.push_back({team_->start([team = team_.get(), call, body = std::move(body)]() mutable {
      try {
        // The future keeps this function, but need not keep the tensors.
        team->run(call, at::kCPU, false, std::exchange(body, {}));
      } catch (const std::exception& error) {
        team->watch().abandon(reason(error));
        throw;
      }
      return at::Tensor();
    })});
    return ++started_;
  }
  // The program's thread queues it, so all ranks launch on their communicators in one order.
  const c10::Stream side = team_->side_stream();
  order_after(record_event(current_stream(device)), side);
  const c10::StreamGuard on_side(side);
  team_->run(call, device, false, body);
  open_.push_back({.device = device, .on_device = record_event(side), .body = std::move(body)});
  return ++started_;
}

void CommStream::wait(Number number) {
  while (started_ - std::ssize(open_) < number) {
    // One that has failed stays first, so that nothing goes on without it.
    const Transfer& transfer = open_.front();
    if (transfer.on_host.valid()) {
      transfer.on_host.get();
    } else {
      order_after(transfer.on_device, current_stream(transfer.device));
    }
    open_.pop_front();
  }
}

}  // namespace torchrig::detail
