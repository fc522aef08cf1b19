#pragma once

#include <memory>

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/core/Stream.h>

// Moving work and values between the host and an accelerator's streams, without the host waiting.
// All of it goes through c10, so one path serves every kind of device.
namespace torchrig::detail {

/// A point in a stream's work. Null stands for one that has been passed.
using Event = std::shared_ptr<c10::Event>;

bool has_streams(at::Device device);
c10::Stream current_stream(at::Device device);
c10::Stream new_stream(at::Device device);
/// Whether a kernel's fault has ended this process's use of the device. It does not wait.
bool has_failed(at::Device device);

/// After all that the stream has been given so far.
Event record_event(const c10::Stream& stream);
/// Has the stream's later work wait for the event.
void order_after(const Event& event, const c10::Stream& stream);
/// Blocks this thread until the event is passed.
void wait_on_host(const Event& event);

/// Lets the current stream use tensors that another made before `made`, and keeps their memory from
/// reuse until it is done with them.
void take_over(const Event& made, at::TensorList tensors);

/// A copy of a strided CPU tensor on the device, through pinned memory, on the current stream.
at::Tensor send_to(at::Device device, const at::Tensor& host);

/// A tensor of no dimensions on that device. From the CPU it travels as a kernel's argument.
at::Tensor scalar_on(at::Device device, const at::Tensor& scalar);

/// A tensor's values on their way to the host. Those of a CPU tensor are there at once.
class LateCopy {
 public:
  explicit LateCopy(const at::Tensor& tensor);

  bool has_arrived() const { return !arrival_ || arrival_->query(); }
  /// Waits, unless has_arrived().
  const at::Tensor& get() const;

 private:
  at::Tensor host_;
  Event arrival_;
};

/// The current device of the thread that made it. A new thread starts on device 0, whoever owns
/// that.
class ThreadDevice {
 public:
  ThreadDevice();
  void apply_to_this_thread() const;

 private:
  at::DeviceIndex index_ = 0;
};

}  // namespace torchrig::detail
