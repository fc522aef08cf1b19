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

/// Until the scope ends, random_engine() and LibTorch's random operators draw, on this thread, from
/// generators of their own. The process's generators neither matter nor move. The exceptions are a
/// device's kernels that take no generator: the dropout inside attention and cuDNN's RNNs.
class PrivateRandom : Interceptor {
 public:
  /// What is not in here yet starts from the seed.
  struct State {
    uint64_t seed = 0;
    std::vector<at::Generator> generators = {};
    std::optional<std::mt19937_64> engine = {};

    State clone() const;
  };

  [[nodiscard]] explicit PrivateRandom(State state);
  ~PrivateRandom() override;

  /// This thread's innermost scope, or null.
  static PrivateRandom* current();
  const State& state() const { return state_; }
  std::mt19937_64& engine();

 private:
  void intercept(OperatorCall& call) override;
  at::Generator generator(at::Device device);

  State state_;
  PrivateRandom* outer_;
  InterceptScope scope_{*this};
};

}  // namespace torchrig::detail
