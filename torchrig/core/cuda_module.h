#pragma once

#include <string>

// Note [The CUDA module]
// All code that links LibTorch's CUDA libraries is in libtorchrig_cuda.so, which is opened at its
// first use. So one build of the rest runs on both the CPU and the CUDA builds of a LibTorch.
namespace torchrig::detail {

/// A function of that module. Null if the module cannot be opened.
void* find_in_cuda_module(const char* name);

/// Why the module cannot be opened, and the cure, as sentences. Empty if it can.
const std::string& cuda_module_problem();

}  // namespace torchrig::detail

#define TORCHRIG_CUDA_ENTRY extern "C" __attribute__((visibility("default")))
#define TORCHRIG_FIND_CUDA_ENTRY(name) \
  reinterpret_cast<decltype(&(name))>(::torchrig::detail::find_in_cuda_module(#name))
