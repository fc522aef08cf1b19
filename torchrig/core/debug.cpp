#include "torchrig/core/debug.h"

#include <atomic>

#include "torchrig/core/environment.h"

namespace torchrig {
namespace {

std::atomic<bool>& debug_flag() {
  static std::atomic<bool> flag = detail::env_flag("TORCHRIG_DEBUG");
  return flag;
}

}  // namespace

bool debug_mode() {
  return debug_flag();
}

void set_debug_mode(bool enabled) {
  debug_flag() = enabled;
}

}  // namespace torchrig
