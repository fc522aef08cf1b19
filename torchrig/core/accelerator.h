#pragma once

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>

namespace torchrig::detail {

/// In a process that also runs Python, exporting leaves a fake GPU behind, which LibTorch counts.
inline at::DeviceIndex accelerator_count() {
  const bool is_fake = at::accelerator::getAccelerator() == at::kCUDA && !at::hasCUDA();
  return is_fake ? at::DeviceIndex{0} : at::accelerator::deviceCount();
}

}  // namespace torchrig::detail
