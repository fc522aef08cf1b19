#include "tests/simulated/machine.h"

#include <sys/mman.h>

#include <cstring>
#include <iostream>

#include <c10/core/CPUAllocator.h>

namespace simulated {
namespace {

// Addresses are never used twice, so a tensor on freed memory is always noticed.
constexpr size_t kAddressSpace = size_t{1} << 38U;

thread_local std::array<c10::StreamId, kDevices> current_streams = {};

int key_of(c10::Stream stream) {
  return (stream.device_index() * kStreams) + static_cast<int>(stream.id());
}

void merge(Clock& clock, const Clock& other) {
  for (size_t i = 0; i < clock.size(); ++i) clock[i] = std::max(clock[i], other[i]);
}

std::string describe(const Block::Use& use) {
  return c10::str(use.what, use.writes ? " writes" : " reads", " on stream ",
                  use.stream % kStreams);
}

}  // namespace

Machine& Machine::instance() {
  static auto& machine = *new Machine;  // Never freed: tensors may be statics too.
  return machine;
}

Machine::Machine()
    : on_fault([](const std::string& message) {
        std::cerr << "fault on the simulated device: " + message + '\n';
        std::abort();
      }) {
  void* const space =
      ::mmap(nullptr, kAddressSpace, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  TORCH_CHECK(space != MAP_FAILED, "no address space for the simulated device");
  first_address_ = next_address_ = reinterpret_cast<uintptr_t>(space);
}

void Machine::fault(const std::string& message) const {
  on_fault(message);
}

void Machine::require_own(c10::DeviceIndex index, const std::string& what) const {
  if (own_index && index != *own_index)
    fault(c10::str(what, " is on device ", int{index}, ", which is not this rank's"));
}

void* Machine::allocate(size_t size) {
  require_own(current_index(), "an allocation");
  const uintptr_t address = std::exchange(next_address_, next_address_ + ((size / 512 + 1) * 512));
  TORCH_CHECK(next_address_ - first_address_ < kAddressSpace, "out of simulated memory");
  const int stream = key_of(current_stream());
  const auto block = std::make_shared<Block>(
      Block{address, size, stream, c10::GetDefaultCPUAllocator()->allocate(size)});
  std::memset(block->bytes.get(), 0xff, size);
  // A caching allocator hands out memory that its stream may not be done with.
  block->uses.push_back({0, size, stream, streams_[stream][stream], true, "its earlier tensor"});
  blocks_.emplace(address, block);
  peak_bytes = std::max(peak_bytes, bytes += static_cast<int64_t>(size));
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

void Machine::free(void* address) {
  const auto block = std::move(blocks_.extract(reinterpret_cast<uintptr_t>(address)).mapped());
  bytes -= static_cast<int64_t>(block->size);
  block->arrivals.clear();
  for (const Block::Use& use : block->uses) {
    if (use.tick > std::max(streams_[block->stream][use.stream], host_[use.stream]) &&
        !block->recorded_streams.contains(use.stream)) {
      return fault(c10::str("memory is freed for reuse on stream ", block->stream % kStreams,
                            " while ", describe(use)));
    }
  }
}

bool Machine::owns(const void* address) const {
  return reinterpret_cast<uintptr_t>(address) - first_address_ < kAddressSpace;
}

std::shared_ptr<Block> Machine::block_at(const void* address) const {
  const auto number = reinterpret_cast<uintptr_t>(address);
  const auto after = blocks_.upper_bound(number);
  auto block = after != blocks_.begin() ? std::prev(after)->second : nullptr;
  TORCH_CHECK(block && number - block->address <= block->size,
              "a device's tensor is on memory that was freed, or is the host's");
  return block;
}

std::byte* Machine::bytes_at(const void* address) const {
  if (address == nullptr) return nullptr;
  const auto block = block_at(address);
  for (const auto& arrive : std::exchange(block->arrivals, {})) arrive();
  return static_cast<std::byte*>(block->bytes.get()) +
         (reinterpret_cast<uintptr_t>(address) - block->address);
}

void Machine::start(c10::Stream stream, const std::string& what) {
  require_own(stream.device_index(), what);
  ++calls[what];
  Clock& clock = streams_[key_of(stream)];
  merge(clock, host_);
  ++clock[key_of(stream)];
}

void Machine::use(const at::Tensor& tensor, c10::Stream stream, bool writes,
                  const std::string& what) {
  if (tensor.numel() == 0) return;
  const auto block = block_at(tensor.const_data_ptr());
  const size_t begin = reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) - block->address;
  size_t last = 0;
  for (int64_t d = 0; d < tensor.dim(); ++d) last += (tensor.size(d) - 1) * tensor.stride(d);
  const int key = key_of(stream);
  const Clock& clock = streams_[key];
  Block::Use own{begin, begin + ((last + 1) * tensor.element_size()), key, clock[key], writes,
                 what};
  TORCH_CHECK(own.end <= block->size, what, " reaches past the end of its memory");
  for (const Block::Use& other : block->uses) {
    if (other.begin < own.end && own.begin < other.end && (writes || other.writes) &&
        other.tick > clock[other.stream]) {
      fault(describe(own) + ", but no event orders that after " + describe(other));
      break;
    }
  }
  std::erase_if(block->uses, [&](const Block::Use& other) {
    const bool is_covered = own.begin <= other.begin && other.end <= own.end &&
                            (writes || (!other.writes && other.stream == key));
    return is_covered || other.tick <= host_[other.stream];
  });
  block->uses.push_back(std::move(own));
}

void Machine::record_stream(const void* address, c10::Stream stream) const {
  if (address != nullptr) block_at(address)->recorded_streams.insert(key_of(stream));
}

Clock Machine::now(c10::Stream stream) const {
  return streams_[key_of(stream)];
}

void Machine::order_after(c10::Stream stream, const Clock& clock) {
  merge(streams_[key_of(stream)], clock);
}

void Machine::host_waits_for(const Clock& clock, const std::string& what) {
  ++waits;
  last_wait = what;
  host_learns_of(clock);
}

void Machine::host_learns_of(const Clock& clock) {
  merge(host_, clock);
  std::list<Action> due;
  for (auto next = actions_.begin(); next != actions_.end();) {
    if (const auto at = next++; at->tick <= host_[at->stream]) due.splice(due.end(), actions_, at);
  }
  for (const Action& action : due) action.run();
}

bool Machine::host_knows(const Clock& clock) const {
  return std::ranges::equal(clock, host_, std::less_equal());
}

void Machine::when_done(c10::Stream stream, std::function<void()> action) {
  const int key = key_of(stream);
  actions_.push_back({key, streams_[key][key], std::move(action)});
}

c10::DeviceIndex& current_index() {
  thread_local c10::DeviceIndex index = 0;
  return index;
}

c10::Stream current_stream(c10::DeviceIndex index) {
  if (index < 0) index = current_index();
  return c10::Stream(c10::Stream::UNSAFE, {kType, index}, current_streams.at(index));
}

c10::Stream stream_from_pool(c10::DeviceIndex index, bool for_collectives) {
  static std::array<std::atomic<int>, 2> taken;
  const int pool = for_collectives ? 1 : 0;
  return c10::Stream(c10::Stream::UNSAFE, current_stream(index).device(),
                     1 + (pool * kPoolStreams) + (taken[pool]++ % kPoolStreams));
}

c10::Stream exchange_stream(c10::Stream stream) {
  const c10::Stream before = current_stream(stream.device_index());
  current_streams.at(stream.device_index()) = stream.id();
  return before;
}

}  // namespace simulated
