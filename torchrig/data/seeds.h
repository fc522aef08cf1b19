#pragma once

#include <cstdint>
#include <optional>

#include "torchrig/comm/communicator.h"
#include "torchrig/core/random.h"

#pragma GCC visibility push(default)
namespace torchrig {

/// Seeds are below this.
constexpr int64_t kSeedLimit = (int64_t{1} << 32) - 1024;

struct SeedOptions {
  /// Whether all GPUs share one stream. Otherwise GPU i is seeded with seed + i.
  bool one_device_seed = false;
  /// Whether each rank has streams of its own, as for dropout. Rank 0 keeps the seed's.
  bool per_rank = false;
  /// Whether an operator that has no deterministic algorithm is an error.
  bool deterministic = false;
  /// Whose ranks `per_rank` counts, and who agree on a drawn seed. By default the world.
  std::optional<Communicator> communicator = {};
};

/// Seeds LibTorch on every device, C's rand() and random_engine(), and later loaders. Turns cuDNN's
/// benchmark off and its deterministic mode on. Returns the seed.
int64_t improve_reproducibility(int64_t seed, const SeedOptions& options = {});

/// The same with a seed from the system's entropy, which is rank 0's on all ranks. Collective.
int64_t improve_reproducibility(const SeedOptions& options = {});

namespace detail {
/// The last seed of improve_reproducibility(). Failing that, the seed of the CPU's generator.
uint64_t job_seed();
}  // namespace detail

}  // namespace torchrig
#pragma GCC visibility pop
