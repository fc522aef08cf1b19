#pragma once

#include <vector>

#include <c10/core/DeviceType.h>
#include <c10/core/ScalarType.h>

#pragma GCC visibility push(default)
namespace torchrig::detail {

/// One thread's autocast settings, for the CPU and the accelerator.
struct AutocastState {
  struct Setting {
    c10::DeviceType device;
    bool enabled;
    c10::ScalarType dtype;
  };

  static AutocastState of_this_thread();
  void apply_to_this_thread() const;

  std::vector<Setting> settings;
  bool caches_casts = false;
};

}  // namespace torchrig::detail
#pragma GCC visibility pop
