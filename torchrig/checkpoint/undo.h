#pragma once

#include <functional>
#include <ranges>
#include <vector>

#include "torchrig/core/text.h"
#include "torchrig/core/warnings.h"

namespace torchrig::detail {

/// The ways back from the changes of a resume(), each added before its change is made.
class Undo {
 public:
  void add(std::function<void()> step) { steps_.push_back(std::move(step)); }

  /// Last to first. One that fails is a warning, since an error is on its way already.
  void run() {
    for (const auto& step : std::exchange(steps_, {}) | std::views::reverse) {
      try {
        step();
      } catch (const std::exception& error) {
        warn("resume() failed, and could not take one of its changes back. " + reason(error));
      }
    }
  }

 private:
  std::vector<std::function<void()>> steps_;
};

}  // namespace torchrig::detail
