#include "tests/support/ranks.h"

int main(int argc, char** argv) try {
  testing::InitGoogleTest(&argc, argv);
  const rig::World world({.timeout = std::chrono::seconds(120), .device_type = torch::kCPU});
  return RUN_ALL_TESTS();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
