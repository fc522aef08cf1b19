// Starts ./dev demo as `torchrig run` would. That command has the server in it, and takes longer to
// build than the demo does.
#include <iostream>

#include <ATen/DeviceAccelerator.h>

#include "cli/run.h"

int main(int argc, char** argv) try {
  // Two ranks cannot share a GPU.
  const int ranks = at::accelerator::deviceCount() == 1 ? 1 : 2;
  return torchrig::cli::run({.ranks = ranks, .command = {argv + 1, argv + argc}});
} catch (const std::exception& error) {
  std::cerr << "torchrig: " << error.what() << '\n';
  return 2;
}
