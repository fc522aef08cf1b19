#pragma once

#include <optional>

#include <ATen/core/Generator.h>

#include "torchrig/core/intercept.h"
#include "torchrig/core/random.h"

namespace torchrig::detail {

/// A seed for the stream `index` of `seed`, unrelated to its neighbours.
uint64_t derive_seed(uint64_t seed, uint64_t index);

/// The CPU's generator, then each GPU's.
std::vector<at::Generator> default_generators();

/// Until the scope ends, random_engine() and LibTorch's random operators on the CPU draw, on this
/// thread, from generators of their own. The process's generators neither matter nor move.
class PrivateRandom : Interceptor {
 public:
  [[nodiscard]] explicit PrivateRandom(uint64_t seed);
  /// Goes on from the given states.
  [[nodiscard]] PrivateRandom(at::Generator generator, const std::mt19937_64& engine);
  ~PrivateRandom() override;

  /// This thread's innermost scope, or null.
  static PrivateRandom* current();
  std::mt19937_64& engine();
  at::Generator& generator();

 private:
  void intercept(OperatorCall& call) override;

  uint64_t seed_;
  PrivateRandom* outer_;
  std::optional<at::Generator> generator_;
  std::optional<std::mt19937_64> engine_;
  InterceptScope scope_{*this};
};

}  // namespace torchrig::detail
