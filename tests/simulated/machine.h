#pragma once

#include <array>
#include <atomic>
#include <list>
#include <map>
#include <mutex>
#include <set>

#include <ATen/core/Tensor.h>

#include "tests/simulated/simulated.h"

// Note [Simulated time]
// Each stream counts its work, and a Clock says how much of each stream's work is known to come
// before some point. Events and the host's waits pass clocks on. Two uses of the same bytes, of
// which one writes, are a fault unless the later one's clock includes the earlier. So a missing
// wait is found in every run, and not only when the timing is unlucky.
//
// A CPU kernel runs when its operator is called, since only it knows the result's shape. But the
// work counts as unfinished until the host has waited for it, and all that the host can see comes
// then: a copy reads or fills pinned memory, and a collective ends.
namespace simulated {

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr int kDevices = 2;
/// For each device: the default stream, a pool that is handed out in turn, and one for collectives.
constexpr int kPoolStreams = 32;
constexpr int kStreams = 1 + (2 * kPoolStreams);

using Clock = std::array<int64_t, kDevices * kStreams>;

/// One allocation. Its address is in pages that the host cannot touch, and its bytes are elsewhere.
struct Block {
  struct Use {
    size_t begin;
    size_t end;
    int stream;
    int64_t tick;
    bool writes;
    std::string what;
  };

  uintptr_t address;
  size_t size;
  int stream;  ///< Which may reuse it as soon as it is freed.
  c10::DataPtr bytes;
  std::set<int> recorded_streams = {};
  std::vector<Use> uses = {};
  /// The ends of collectives that write to it.
  std::vector<std::function<void()>> arrivals = {};
};

/// All state of both devices. Callers hold `mutex`, except for the atomic members.
class Machine {
 public:
  static Machine& instance();

  void fault(const std::string& message) const;
  /// A fault unless this process may use that device.
  void require_own(c10::DeviceIndex index, const std::string& what) const;

  void* allocate(size_t size);
  void free(void* address);
  std::shared_ptr<Block> block_at(const void* address) const;
  bool owns(const void* address) const;
  /// Where the bytes of a device's address are, once all collectives on them have ended.
  std::byte* bytes_at(const void* address) const;

  /// Starts a piece of work, to which the next calls of use() on that stream belong.
  void start(c10::Stream stream, const std::string& what);
  void use(const at::Tensor& tensor, c10::Stream stream, bool writes, const std::string& what);
  void record_stream(const void* address, c10::Stream stream) const;

  Clock now(c10::Stream stream) const;
  void order_after(c10::Stream stream, const Clock& clock);
  void host_waits_for(const Clock& clock, const std::string& what);
  /// As host_waits_for(), for work that was found to be done.
  void host_learns_of(const Clock& clock);
  bool host_knows(const Clock& clock) const;
  /// Has `action` called once the host knows that the stream's present work is done.
  void when_done(c10::Stream stream, std::function<void()> action);

  std::recursive_mutex mutex;
  FaultHandler on_fault;
  std::optional<c10::DeviceIndex> own_index;
  std::map<std::string, int64_t> calls;
  int64_t bytes = 0;
  int64_t peak_bytes = 0;
  int64_t waits = 0;
  std::string last_wait;
  std::atomic<int64_t> pinned_bytes = 0;
  std::atomic<bool> waits_are_removed = false;

 private:
  struct Action {
    int stream;
    int64_t tick;
    std::function<void()> run;
  };
  Machine();

  uintptr_t first_address_;
  uintptr_t next_address_;
  std::map<uintptr_t, std::shared_ptr<Block>> blocks_;
  std::array<Clock, kDevices * kStreams> streams_ = {};
  Clock host_ = {};
  std::list<Action> actions_;
};

c10::DeviceIndex& current_index();
/// This thread's, on the current device if `index` is negative.
c10::Stream current_stream(c10::DeviceIndex index = -1);
c10::Stream stream_from_pool(c10::DeviceIndex index, bool for_collectives);
c10::Stream exchange_stream(c10::Stream stream);

/// A CPU tensor on the bytes of a device's. It is no use of them.
at::Tensor on_host(const at::Tensor& tensor);

// Each file's part of the installation.
void register_runtime();
void register_operators();
void register_cuda_operators();
void register_backend();

/// The CPU generator that does the drawing for one of the device's.
at::Generator host_generator(const at::Generator& generator);
bool is_pinned(const void* address);
/// Keeps the contents.
void resize_storage(const c10::Storage& storage, size_t size);

}  // namespace simulated
