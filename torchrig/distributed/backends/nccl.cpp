#ifdef USE_C10D_NCCL
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#endif

#include "torchrig/core/text.h"
#include "torchrig/distributed/backends/c10d_backends.h"

namespace torchrig::detail {

#ifdef USE_C10D_NCCL

bool has_nccl() {
  return true;
}

BackendPtr make_nccl(const GroupSpec& spec) {
  const auto options = c10d::ProcessGroupNCCL::Options::create();
  options->timeout = spec.timeout;
  return c10::make_intrusive<c10d::ProcessGroupNCCL>(spec.store, spec.rank, spec.size, options);
}

#else

bool has_nccl() {
  return false;
}

BackendPtr make_nccl(const GroupSpec& /*spec*/) {
  fail("This LibTorch has no NCCL. Build torchrig on one that has CUDA.");
}

#endif

}  // namespace torchrig::detail
