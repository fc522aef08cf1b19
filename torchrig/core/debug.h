#pragma once

#include "torchrig/core/scope.h"

#pragma GCC visibility push(default)
namespace torchrig {

/// In debug mode torchrig starts no worker thread or process: loaders, saves and weight loading
/// run on the caller's thread, with the same results. The mode is one for the whole process, and
/// starts on if TORCHRIG_DEBUG=1.
bool debug_mode();
void set_debug_mode(bool enabled);

/// Sets debug mode until the scope ends.
class DebugMode : detail::Immovable {
 public:
  [[nodiscard]] explicit DebugMode(bool enabled) { set_debug_mode(enabled); }
  ~DebugMode() { set_debug_mode(previous_); }

 private:
  bool previous_ = debug_mode();
};

struct DebugEnabled : DebugMode {
  [[nodiscard]] DebugEnabled() : DebugMode(true) {}
};

struct DebugDisabled : DebugMode {
  [[nodiscard]] DebugDisabled() : DebugMode(false) {}
};

}  // namespace torchrig
#pragma GCC visibility pop
