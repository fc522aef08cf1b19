#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <thread>

#include <ATen/core/Tensor.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

/// The streams and events of a device whose memory is the CPU's. Stream 0, for compute, is the
/// calling thread. Stream 1 is a queue whose copies first poison their target, and complete late.
class LateDevice : public c10::impl::DeviceGuardImplInterface {
 public:
  static constexpr auto kType = c10::DeviceType::PrivateUse1;

  static LateDevice& instance() {
    static LateDevice device;
    static const c10::impl::DeviceGuardImplRegistrar registrar(kType, &device);
    return device;
  }

  /// The source is read only when the copy happens, as a real device would read it.
  void copy(const at::Tensor& to, const at::Tensor& from) const {
    if (current_ != 1) throw std::logic_error("a copy is not on the copy stream");
    enqueue([target = to.data_ptr(), source = from.data_ptr(), bytes = to.nbytes()] {
      std::memset(target, 0xff, bytes);
      std::this_thread::sleep_for(std::chrono::microseconds(200));
      std::memcpy(target, source, bytes);
    });
  }

  /// Whether compute waits for events. A test turns this off to show that it would notice.
  std::atomic<bool> honours_events = true;
  /// How often the copy stream was made to wait for compute.
  mutable std::atomic<int> waits_for_compute = 0;

  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return {kType, 0}; }
  c10::Device exchangeDevice(c10::Device /*device*/) const override { return getDevice(); }
  void setDevice(c10::Device /*device*/) const override {}
  void uncheckedSetDevice(c10::Device /*device*/) const noexcept override {}
  c10::Stream getStream(c10::Device /*device*/) const override { return stream(current_); }
  c10::Stream getNewStream(c10::Device /*device*/, int /*priority*/) const override {
    return stream(1);
  }
  c10::Stream exchangeStream(c10::Stream next) const override {
    return stream(std::exchange(current_, next.id()));
  }

  void record(void** event, const c10::Stream& on, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    destroyEvent(*event, 0);
    *event = new Event{on.id() == 1 ? enqueue([] {}) : std::shared_future<void>()};
  }
  void block(void* event, const c10::Stream& waiter) const override {
    if (waiter.id() == 1 && !static_cast<Event*>(event)->done.valid()) ++waits_for_compute;
    if (waiter.id() == 0 && honours_events) synchronizeEvent(event);
  }
  void synchronizeEvent(void* event) const override {
    if (const auto done = static_cast<Event*>(event)->done; done.valid()) done.wait();
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Event*>(event);
  }

 private:
  struct Event {
    std::shared_future<void> done;
  };

  c10::Stream stream(c10::StreamId id) const {
    return c10::Stream(c10::Stream::UNSAFE, getDevice(), id);
  }

  std::shared_future<void> enqueue(std::function<void()> work) const {
    const std::scoped_lock lock(mutex_);
    changed_.notify_one();
    return queue_.emplace_back(std::move(work)).get_future().share();
  }

  void drain(const std::stop_token& stop) const {
    std::unique_lock lock(mutex_);
    while (changed_.wait(lock, stop, [&] { return !queue_.empty(); })) {
      auto work = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      work();
      lock.lock();
    }
  }

  static inline thread_local c10::StreamId current_ = 0;
  mutable std::mutex mutex_;
  mutable std::condition_variable_any changed_;
  mutable std::deque<std::packaged_task<void()>> queue_;
  std::jthread thread_{[this](const std::stop_token& stop) { drain(stop); }};
};
