#pragma once

#include <torch/torch.h>
#include <torchrig/torchrig.h>

// The device under test, which TORCHRIG_TEST_DEVICE names: cpu (the default), simulated or cuda.
// Values are made on the CPU and then moved, so that a seed gives the same ones everywhere.
namespace here {

using torch::IntArrayRef;
using torch::Tensor;
using torch::TensorOptions;

/// Set by run_tests().
inline torch::Device& device() {
  static torch::Device chosen = torch::kCPU;
  return chosen;
}

inline bool is_cpu() {
  return device().is_cpu();
}

inline bool is_simulated() {
  return device().is_privateuseone();
}

template <typename Module>
Module placed(Module module) {
  if (!is_cpu()) torchrig::move_to(module, device());
  return module;
}

/// LibTorch's own seeds only the devices that it was built for.
inline void manual_seed(uint64_t seed) {
  torch::manual_seed(seed);
  if (is_simulated())
    at::Generator(at::globalContext().defaultGenerator(device())).set_current_seed(seed);
}

inline Tensor empty(IntArrayRef sizes, TensorOptions options = {}) {
  return torch::empty(sizes, options.device(device()));
}
inline Tensor zeros(IntArrayRef sizes, TensorOptions options = {}) {
  return torch::zeros(sizes, options.device(device()));
}
inline Tensor ones(IntArrayRef sizes, TensorOptions options = {}) {
  return torch::ones(sizes, options.device(device()));
}
inline Tensor full(IntArrayRef sizes, const torch::Scalar& value, TensorOptions options = {}) {
  return torch::full(sizes, value, options.device(device()));
}
inline Tensor rand(IntArrayRef sizes) {
  return torch::rand(sizes).to(device());
}
inline Tensor randn(IntArrayRef sizes, TensorOptions options = {}) {
  return torch::randn(sizes, options).to(device());
}
inline Tensor randint(int64_t low, int64_t high, IntArrayRef sizes) {
  return torch::randint(low, high, sizes).to(device());
}
inline Tensor randint(int64_t high, IntArrayRef sizes, TensorOptions options) {
  return torch::randint(high, sizes, options).to(device());
}
inline Tensor arange(auto... bounds) {
  return torch::arange(bounds...).to(device());
}
inline Tensor tensor(const torch::detail::TensorDataContainer& values) {
  return torch::tensor(values).to(device());
}

}  // namespace here

#define SKIP_ON_A_DEVICE(why) \
  if (!here::is_cpu()) GTEST_SKIP() << (why)
#define SKIP_WITHOUT_SPARSE_TENSORS() \
  if (here::is_simulated()) GTEST_SKIP() << "the simulated device has no sparse tensors"
#define SKIP_UNLESS_SIMULATED() \
  if (!here::is_simulated()) GTEST_SKIP() << "it needs the simulated device"
