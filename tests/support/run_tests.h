#pragma once

#include "tests/support/support.h"

/// A test program's main(). It exits with 77, for a skip, if the ranks cannot have GPUs.
inline int run_tests(int argc, char** argv, bool needs_world) try {
  testing::InitGoogleTest(&argc, argv);
  const auto variable = [](const char* name, const char* otherwise) {
    const char* value = std::getenv(name);
    return std::string(value != nullptr ? value : otherwise);
  };
  const torch::Device wanted(variable("TORCHRIG_TEST_DEVICE", "cpu"));
  const int ranks = std::stoi(variable("WORLD_SIZE", "1"));
  if (wanted.is_cuda() && torch::cuda::device_count() < ranks) {
    std::cout << "skipped: this needs " << ranks << " of this host's "
              << int{torch::cuda::device_count()} << " GPUs\n";
    return 77;
  }
#ifndef USE_C10D_NCCL
  if (wanted.is_cuda() && ranks > 1) {
    std::cout << "skipped: this build has no NCCL\n";
    return 77;
  }
#endif
  at::globalContext().setAllowTF32CuDNN(false);
  at::globalContext().setDeterministicCuDNN(true);
  std::optional<rig::World> world;
  if (needs_world || !wanted.is_cpu()) {
    here::device() = world
                         .emplace(rig::WorldOptions{.timeout = std::chrono::seconds(120),
                                                    .device_type = wanted.type()})
                         .device();
  }
  std::cout << "on " << here::device() << '\n';
  return RUN_ALL_TESTS();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
