#pragma once

#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "torchrig/core/scope.h"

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
};

/// Seeds LibTorch on every device, C's rand() and random_engine(), and later loaders. Turns cuDNN's
/// benchmark off and its deterministic mode on. Returns the seed.
int64_t improve_reproducibility(int64_t seed, const SeedOptions& options = {});

/// The same with a seed from the system's entropy, which is rank 0's on all ranks. Collective.
int64_t improve_reproducibility(const SeedOptions& options = {});

/// An engine for <random>, for one thread at a time. In a dataset that a loader calls, it is one
/// that belongs to the batch.
std::mt19937_64& random_engine();

/// The states of all the generators that improve_reproducibility() seeds.
struct RandomState {
  at::Tensor cpu;
  std::vector<at::Tensor> devices;
  at::Tensor engine;
  at::Tensor c_rand;
};

RandomState get_random_state();
void set_random_state(const RandomState& state);

/// Puts all generators back, when the scope ends, to where they were.
class PreserveRandomState : detail::Immovable {
 public:
  [[nodiscard]] PreserveRandomState() : state_(get_random_state()) {}
  ~PreserveRandomState() { set_random_state(state_); }

 private:
  RandomState state_;
};

}  // namespace torchrig
