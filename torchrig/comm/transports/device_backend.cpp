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
namespace {

BackendPtr (*make_private_use_backend)(const BackendSpec&, at::Device) = nullptr;

#ifdef USE_C10D_NCCL

BackendPtr make_nccl(const BackendSpec& spec, [[maybe_unused]] at::Device device) {
#ifdef TORCHRIG_SECOND_NCCL
  using Nccl = c10d::nccl2::ProcessGroupNCCL;
#else
  using Nccl = c10d::ProcessGroupNCCL;
#endif
  const auto options = Nccl::Options::create();
  options->timeout = spec.timeout;
  BackendPtr backend = c10::make_intrusive<Nccl>(spec.store, spec.rank, spec.size, options);
#ifdef TORCHRIG_SECOND_NCCL
  backend->setBoundDeviceId(device);
#endif
  return backend;
}

#endif

auto maker_for([[maybe_unused]] at::DeviceType type) {
#ifdef USE_C10D_NCCL
  if (type == at::kCUDA) return &make_nccl;
#endif
  return type == at::kPrivateUse1 ? make_private_use_backend : nullptr;
}

}  // namespace

bool has_device_backend(at::DeviceType type) {
  return maker_for(type) != nullptr;
}

BackendPtr make_device_backend(const BackendSpec& spec, at::Device device) {
  const auto make = maker_for(device.type());
  if (make == nullptr) fail("This build has no backend for ", device.type(), '.');
  return make(spec, device);
}

void set_private_use_backend(BackendPtr (*make)(const BackendSpec&, at::Device)) {
  make_private_use_backend = make;
}

}  // namespace torchrig::detail
