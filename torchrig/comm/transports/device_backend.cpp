#include "torchrig/comm/transports/c10d_backends.h"
#include "torchrig/core/text.h"

namespace torchrig::detail {
namespace {

BackendPtr (*make_private_use_backend)(const BackendSpec&, at::Device) = nullptr;

BackendPtr make_nccl(const BackendSpec& spec, at::Device device) {
  BackendPtr made;
  TORCHRIG_FIND_CUDA_ENTRY(torchrig_make_nccl)(spec, device, made);
  return made;
}

auto maker_for(at::DeviceType type) {
  if (type == at::kCUDA && cuda_module_problem().empty()) return &make_nccl;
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
