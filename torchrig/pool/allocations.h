#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "torchrig/pool/arena.h"
#include "torchrig/pool/region.h"

// Note [Equal weights]
// Regions that are known to have equal bytes have one Allocation, and so one place in the arena.
// Each keeps its own source, and whichever is placed first fills the allocation. A sample of a
// region's bytes finds the resident allocations that may be equal, and a comparison of all bytes
// decides. That is done before the region is placed, so a model never evicts the one that it shares
// with, and once, since the region keeps the allocation while its source stays the same.
//
// LibTorch tells us whenever it gives out a pointer to write through. An allocation with one holder
// is then never shared. A region whose allocation has others gets a copy for the rest of that call,
// and a allocation of its own for good.
namespace torchrig::detail {

/// A region's size, and a hash of its last bytes.
using Sample = std::pair<int64_t, size_t>;
using AllocationsBySample = std::multimap<Sample, std::shared_ptr<Allocation>>;

/// The bytes of one region or of several, and their place. The pool's mutex guards it.
struct Allocation {
  explicit Allocation(std::optional<Sample> its_sample = {}) : sample(std::move(its_sample)) {}

  bool is_resident() const { return offset >= 0; }
  bool is_arriving() const { return filler != nullptr && filler->pending > 0; }

  /// Without one it is never shared.
  const std::optional<Sample> sample;
  int64_t offset = -1;
  int64_t room = 0;
  /// The region whose source it is copied from, while that is placed.
  const Region* filler = nullptr;
  /// Its copies that have not succeeded.
  int missing = 0;
  /// Comparisons that keep it in place.
  int readers = 0;
  AllocationsBySample::iterator entry;

  /// Guards these two and the holders' `copy` against calls, which lack the pool's mutex.
  std::mutex writing;
  int holders = 0;
  bool is_written = false;
};

/// Gives regions their allocations' places, and frees a place when its last holder leaves. All
/// calls need the pool's mutex.
class Allocations : Immovable {
 public:
  explicit Allocations(Arena& arena) : arena_(arena) {}

  /// Places the region if its allocation is resident and whole.
  static bool join(Region& region);
  /// Places it where its bytes are yet to be copied, and counts one copy as missing.
  bool allocate(Region& region);
  void leave(Region& region);

  /// A few resident allocations that may have the region's bytes. They stay until end_reading().
  std::vector<std::shared_ptr<Allocation>> begin_reading(const Region& region);
  void end_reading(Allocation& allocation);

 private:
  void free_if_unused(Allocation& allocation);

  Arena& arena_;
  AllocationsBySample resident_;
};

/// For a bound region, until its storage is next pointed elsewhere.
void copy_on_write(const Region& region);

}  // namespace torchrig::detail
