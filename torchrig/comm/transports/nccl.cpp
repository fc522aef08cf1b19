// LibTorch 2.16 has only its second implementation of NCCL's backend.
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#else
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
#define TORCHRIG_SECOND_NCCL
#endif

#include "torchrig/comm/transports/c10d_backends.h"

namespace torchrig::detail {

void torchrig_make_nccl(const BackendSpec& spec, [[maybe_unused]] at::Device device,
                        BackendPtr& made) {
#ifdef TORCHRIG_SECOND_NCCL
  using Nccl = c10d::nccl2::ProcessGroupNCCL;
#else
  using Nccl = c10d::ProcessGroupNCCL;
#endif
  const auto options = Nccl::Options::create();
  options->timeout = spec.timeout;
  made = c10::make_intrusive<Nccl>(spec.store, spec.rank, spec.size, options);
#ifdef TORCHRIG_SECOND_NCCL
  made->setBoundDeviceId(device);
#endif
}

}  // namespace torchrig::detail
