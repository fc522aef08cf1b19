#include "torchrig/data/seeds.h"

#include <cstdlib>

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include "torchrig/comm/current.h"
#include "torchrig/core/private_random.h"
#include "torchrig/core/text.h"

namespace torchrig {
namespace {

std::atomic<int64_t> chosen_seed = -1;

}  // namespace

int64_t improve_reproducibility(int64_t seed, const SeedOptions& options) {
  if (seed < 0 || seed >= kSeedLimit) {
    detail::fail("The seed ", seed, " is out of range. Choose one from 0 to ", kSeedLimit - 1,
                 " (below 2^32 - 1024).");
  }
  int rank = 0;
  if (options.per_rank)
    rank = options.communicator ? options.communicator->rank() : detail::read_launch_info().rank;
  const uint64_t own = rank == 0 ? seed : detail::derive_seed(seed, rank) % kSeedLimit;
  auto generators = detail::default_generators();
  for (size_t i = 0; i < generators.size(); ++i) {
    const std::scoped_lock lock(generators[i].mutex());
    generators[i].set_current_seed(i == 0 || options.one_device_seed ? own : own + i - 1);
  }
  std::srand(static_cast<unsigned>(own));
  random_engine().seed(own);
  at::globalContext().setBenchmarkCuDNN(false);
  at::globalContext().setDeterministicCuDNN(true);
  if (options.deterministic) {
    ::setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*overwrite=*/0);  // cuBLAS needs it for that.
    at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false);
  }
  chosen_seed = seed;
  return seed;
}

int64_t improve_reproducibility(const SeedOptions& options) {
  std::random_device entropy;
  int64_t seed = std::uniform_int_distribution<int64_t>(0, kSeedLimit - 1)(entropy);
  if (const auto team =
          detail::team_or_world(options.communicator, "improve_reproducibility() without a seed")) {
    team->broadcast("improve_reproducibility", at::from_blob(&seed, {1}, at::kLong), 0, true);
  }
  return improve_reproducibility(seed, options);
}

uint64_t detail::job_seed() {
  if (const int64_t seed = chosen_seed; seed >= 0) return seed;
  return at::detail::getDefaultCPUGenerator().current_seed();
}

}  // namespace torchrig
