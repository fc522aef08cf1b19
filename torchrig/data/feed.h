#pragma once

#include <random>

#include "torchrig/comm/team.h"
#include "torchrig/core/private_random.h"
#include "torchrig/core/values.h"
#include "torchrig/data/loader_core.h"

namespace torchrig::detail {

/// What a loader's feed goes by. It changes only while no worker runs.
struct Deal {
  LoaderOptions options;
  int64_t rank = 0;
  int64_t ranks = 1;
  uint64_t seed = 0;
  int64_t epoch = 0;
  /// Set if the ranks must talk during a loop.
  std::shared_ptr<Team> team = nullptr;

  uint64_t epoch_seed() const { return derive_seed(seed, epoch); }
};

/// Where a loader's batches come from, and how far the epoch has got. Workers call make(); the
/// thread that iterates calls all else.
class Feed : Immovable {
 public:
  struct Step {
    /// Null at the end of the epoch.
    LoaderCore::AnyBatch batch = nullptr;
    /// Moves the feed past this step, once the batch is handed out.
    std::function<void()> pass = nullptr;
  };

  virtual ~Feed() = default;

  /// Gets ready to go on from where the epoch is. Returns how many steps are left at most.
  virtual int64_t start() = 0;
  /// The step that is `step` after that start.
  virtual Step make(int worker, int64_t step) = 0;
  /// Whether the epoch goes on, given whether it does on this rank. May be collective.
  virtual bool goes_on(bool here) const { return here; }
  /// Goes to the beginning of an epoch.
  virtual void rewind() = 0;

  virtual int64_t size() const = 0;
  virtual int64_t remaining() const = 0;

  virtual void save(const Dict& state) const = 0;
  /// Checks a state, and returns what restores it after rewind().
  virtual std::function<void()> prepare_load(const c10::IValue& state) = 0;
};

std::unique_ptr<Feed> make_feed(const Deal& deal, IndexedSource source);
std::unique_ptr<Feed> make_feed(const Deal& deal, StreamSource source);

/// A number in a loader's saved state.
int64_t saved_integer(const c10::IValue& state, const char* key);

/// std::shuffle may differ between standard libraries, and a checkpoint must not.
template <typename Item>
void shuffle_portably(std::vector<Item>& items, uint64_t seed) {
  std::mt19937_64 engine(seed);
  for (size_t i = items.size(); i > 1; --i) std::swap(items[i - 1], items[engine() % i]);
}

}  // namespace torchrig::detail
