#pragma once

#include <cstdlib>

#include <ATen/DeviceAccelerator.h>

/// The kind that TORCHRIG_TEST_DEVICE names: cpu (the default), simulated or cuda.
inline at::DeviceType wanted_device_type() {
  const char* name = std::getenv("TORCHRIG_TEST_DEVICE");
  return at::Device(name != nullptr ? name : "cpu").type();
}

/// A time includes the work that it has queued.
inline void finish_work_on(at::Device device) {
  if (!device.is_cpu()) at::accelerator::synchronizeDevice(device.index());
}
