#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "torchrig/comm/transports/transport.h"
#include "torchrig/core/posix.h"

namespace torchrig::detail {

/// Memory that the ranks of one host share, and a barrier among them. It is a file without a name
/// that only this user can open, so it goes away with its last process, however that ends.
///
/// Work proceeds in rounds, each with at least one barrier. Rounds alternate between two buffers a
/// rank: who starts to write round k + 2 has passed a barrier of round k + 1, so all have read k.
class SharedSegment : Immovable {
 public:
  static constexpr size_t kBufferBytes = 512 << 10;

  /// The folder whose file system holds segments: TORCHRIG_SHM_DIR, or /dev/shm.
  static std::string folder();

  /// `ranks` are the world's numbers for the members, and `index` is this one's place among them.
  /// Member 0 passes no handle and creates the segment; the others pass its ipc_handle().
  SharedSegment(std::vector<int> ranks, int index, const std::string& ipc_handle);
  ~SharedSegment();

  std::string ipc_handle() const;
  int index() const { return index_; }
  int size() const { return static_cast<int>(ranks_.size()); }

  void start_round() { ++round_; }
  /// A member's buffer in this round.
  std::byte* buffer(int member) const;
  /// Waits for all members, and gives up if one is gone or in another call.
  void barrier(Waiter& waiter);

 private:
  struct Slot;

  void create();
  void attach(const std::string& ipc_handle);
  size_t bytes() const;
  Slot& slot(int member) const;
  bool has_arrived(int member) const;
  void wait_for(int member, Waiter& waiter) const;
  void check_members(Waiter& waiter) const;

  std::vector<int> ranks_;
  int index_;
  Descriptor fd_;
  std::unique_ptr<Mapping> memory_;
  uint32_t step_ = 0;
  uint32_t round_ = 0;
  bool has_own_core_ = true;
};

}  // namespace torchrig::detail
