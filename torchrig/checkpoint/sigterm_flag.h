#pragma once

#include <atomic>
#include <csignal>

#include "torchrig/core/scope.h"

namespace torchrig::detail {

/// While it lives, SIGTERM only sets a flag.
class SigtermFlag : Immovable {
 public:
  SigtermFlag() {
    arrived_ = false;
    struct sigaction action{};
    action.sa_handler = [](int) { arrived_ = true; };
    action.sa_flags = SA_RESTART;
    ::sigaction(SIGTERM, &action, &previous_);
  }
  ~SigtermFlag() { ::sigaction(SIGTERM, &previous_, nullptr); }

  static bool arrived() { return arrived_; }

 private:
  static inline std::atomic<bool> arrived_ = false;
  struct sigaction previous_{};
};

}  // namespace torchrig::detail
