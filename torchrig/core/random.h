#pragma once

#include <random>
#include <vector>

#include <ATen/core/Tensor.h>

#include "torchrig/core/scope.h"

#pragma GCC visibility push(default)
namespace torchrig {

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
#pragma GCC visibility pop
