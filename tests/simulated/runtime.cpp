// What c10 and ATen ask of an accelerator: streams, events, allocators and generators.

#include <bit>
#include <cstring>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>

#include "tests/simulated/machine.h"

namespace simulated {
namespace {

using Lock = std::scoped_lock<std::recursive_mutex>;

Machine& machine() {
  return Machine::instance();
}

class Streams : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  c10::Device getDevice() const override { return {kType, current_index()}; }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = getDevice();
    setDevice(device);
    return before;
  }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() < kDevices, "there is no ", device);
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_index() = device.index();
  }

  c10::Stream getStream(c10::Device device) const override {
    return current_stream(device.index());
  }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, getStream(device).device());
  }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    return stream_from_pool(device.index(), false);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override { return exchange_stream(stream); }
  void synchronizeStream(const c10::Stream& stream) const override {
    const Lock lock(machine().mutex);
    machine().host_waits_for(machine().now(stream), "a stream's synchronize()");
  }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    for (int id = 0; id < kStreams; ++id)
      synchronizeStream(c10::Stream(c10::Stream::UNSAFE, current_stream(index).device(), id));
  }
  void recordDataPtrOnStream(const c10::DataPtr& memory, const c10::Stream& stream) const override {
    const Lock lock(machine().mutex);
    machine().record_stream(memory.get(), stream);
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    const Lock lock(machine().mutex);
    machine().require_own(stream.device_index(), "an event");
    require_own_thread();
    destroyEvent(*event, 0);
    *event = new Event{machine().now(stream)};
  }
  void block(void* event, const c10::Stream& stream) const override {
    const Lock lock(machine().mutex);
    require_own_thread();
    if (!machine().waits_are_removed)
      machine().order_after(stream, static_cast<Event*>(event)->clock);
  }
  // The device runs behind the host: work is done only when it is asked after for the third time.
  bool queryEvent(void* event) const override {
    const Lock lock(machine().mutex);
    Event& own = *static_cast<Event*>(event);
    if (++own.queries == 3) machine().host_learns_of(own.clock);
    return machine().host_knows(own.clock);
  }
  void synchronizeEvent(void* event) const override {
    const Lock lock(machine().mutex);
    machine().host_waits_for(static_cast<Event*>(event)->clock, "an event's synchronize()");
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    const Lock lock(machine().mutex);
    if (event != nullptr) require_own_thread();
    delete static_cast<Event*>(event);
  }

 private:
  // CUDA's events open the thread's current device.
  static void require_own_thread() { machine().require_own(current_index(), "an event's thread"); }

  struct Event {
    Clock clock;
    int queries = 0;
  };
};

class DeviceMemory : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    const Lock lock(machine().mutex);
    void* const address = size > 0 ? machine().allocate(size) : nullptr;
    return {address, address, &release, {kType, current_index()}};
  }
  void copy_data(void* /*to*/, const void* /*from*/, size_t /*count*/) const override {
    TORCH_CHECK(false, "the simulated device has no lazy clones");
  }

 private:
  static void release(void* address) {
    const Lock lock(machine().mutex);
    machine().free(address);
  }
};

std::map<const char*, size_t, std::less<>>& pinned_ranges() {
  static auto& ranges = *new std::map<const char*, size_t, std::less<>>;
  return ranges;
}

class PinnedMemory : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    const Lock lock(machine().mutex);
    machine().require_own(current_index(), "the context that pins memory");
    const size_t rounded = std::bit_ceil(size);
    void* const address = c10::GetDefaultCPUAllocator()->raw_allocate(rounded);
    pinned_ranges().emplace(static_cast<char*>(address), rounded);
    machine().pinned_bytes += static_cast<int64_t>(rounded);
    return {address, address, &release, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t count) const override {
    default_copy_data(to, from, count);
  }

 private:
  static void release(void* address) {
    const Lock lock(machine().mutex);
    machine().pinned_bytes -=
        static_cast<int64_t>(pinned_ranges().extract(static_cast<char*>(address)).mapped());
    c10::GetDefaultCPUAllocator()->raw_deallocate(address);
  }
};

class DeviceGenerator : public c10::GeneratorImpl {
 public:
  DeviceGenerator(c10::DeviceIndex index, at::Generator on_host)
      : GeneratorImpl({kType, index}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        host(std::move(on_host)) {}

  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed); }
  uint64_t current_seed() const override { return host.current_seed(); }
  uint64_t seed() override { return host.seed(); }
  void set_offset(uint64_t offset) override { host.set_offset(offset); }
  uint64_t get_offset() const override { return host.get_offset(); }
  void set_state(const c10::TensorImpl& state) override {
    host.unsafeGetGeneratorImpl()->set_state(state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return host.unsafeGetGeneratorImpl()->get_state();
  }

  at::Generator host;

 private:
  DeviceGenerator* clone_impl() const override {
    return new DeviceGenerator(device().index(), host.clone());
  }
};

class Hooks : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  c10::DeviceIndex deviceCount() const override { return kDevices; }
  c10::DeviceIndex getCurrentDevice() const override { return current_index(); }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_; }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    resize_storage(storage, size);
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return at::make_generator<DeviceGenerator>(current_stream(index).device_index(),
                                               at::detail::createCPUGenerator());
  }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return defaults_.at(current_stream(index).device_index());
  }

 private:
  mutable PinnedMemory pinned_;
  std::array<at::Generator, kDevices> defaults_{Hooks::getNewGenerator(0),
                                                Hooks::getNewGenerator(1)};
};

}  // namespace

void register_runtime() {
  c10::register_privateuse1_backend("simulated");
  static const c10::impl::DeviceGuardImplRegistrar streams(kType, new Streams);
  c10::SetAllocator(kType, new DeviceMemory);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

at::Generator host_generator(const at::Generator& generator) {
  return generator.get<DeviceGenerator>()->host;
}

bool is_pinned(const void* address) {
  const Lock lock(machine().mutex);
  const auto* byte = static_cast<const char*>(address);
  const auto after = pinned_ranges().upper_bound(byte);
  if (after == pinned_ranges().begin()) return false;
  const auto& [start, size] = *std::prev(after);
  return byte < start + size;
}

void resize_storage(const c10::Storage& storage, size_t size) {
  TORCH_CHECK(storage.resizable(), "this storage cannot be resized");
  const Lock lock(machine().mutex);
  const c10::DeviceGuard on_device(storage.device());
  c10::DataPtr memory = storage.allocator()->allocate(size);
  if (const size_t kept = std::min(size, storage.nbytes()); kept > 0)
    std::memcpy(machine().bytes_at(memory.get()), machine().bytes_at(storage.data()), kept);
  storage.set_data_ptr_noswap(std::move(memory));
  storage.set_nbytes(size);
}

}  // namespace simulated
