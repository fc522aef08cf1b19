#include "torchrig/core/cuda_module.h"

#include <dlfcn.h>

#include "torchrig/core/text.h"

namespace torchrig::detail {
namespace {

struct CudaModule {
  CudaModule() {
    if (::dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD) == nullptr) {
      problem = "This LibTorch has no CUDA. Install a build of it that has.";
      return;
    }
    // It is beside libtorchrig_check.so, and so on the search path of whatever links this file.
    handle = ::dlopen("libtorchrig_cuda.so", RTLD_NOW);
    if (handle != nullptr) return;
    problem = concat("torchrig's CUDA module did not load (", escape(::dlerror()),
                     "). Build torchrig with this LibTorch, where the CUDA toolkit is installed.");
  }

  void* handle = nullptr;
  std::string problem;
};

const CudaModule& cuda_module() {
  static const CudaModule opened;
  return opened;
}

}  // namespace

void* find_in_cuda_module(const char* name) {
  return cuda_module().handle == nullptr ? nullptr : ::dlsym(cuda_module().handle, name);
}

const std::string& cuda_module_problem() {
  return cuda_module().problem;
}

}  // namespace torchrig::detail
