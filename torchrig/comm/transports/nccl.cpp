#ifdef USE_C10D_NCCL
// LibTorch 2.16 has only its second implementation of NCCL's backend.
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#else
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
#define TORCHRIG_SECOND_NCCL
#endif
#endif

#include "torchrig/comm/transports/c10d_backends.h"
#include "torchrig/core/text.h"

namespace torchrig::detail {

#ifdef USE_C10D_NCCL

bool has_nccl() {
  return true;
}

BackendPtr make_nccl(const BackendSpec& spec) {
#ifdef TORCHRIG_SECOND_NCCL
  using Nccl = c10d::nccl2::ProcessGroupNCCL;
#else
  using Nccl = c10d::ProcessGroupNCCL;
#endif
  const auto options = Nccl::Options::create();
  options->timeout = spec.timeout;
  BackendPtr backend = c10::make_intrusive<Nccl>(spec.store, spec.rank, spec.size, options);
#ifdef TORCHRIG_SECOND_NCCL
  // The first connects in its first collective. The second connects here.
  backend->setBoundDeviceId(at::Device(at::kCUDA, c10::cuda::current_device()));
#endif
  return backend;
}

#else

bool has_nccl() {
  return false;
}

BackendPtr make_nccl(const BackendSpec& /*spec*/) {
  fail("This LibTorch has no NCCL. Build torchrig on one that has CUDA.");
}

#endif

}  // namespace torchrig::detail
