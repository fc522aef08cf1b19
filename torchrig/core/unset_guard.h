#pragma once

#include "torchrig/core/intercept.h"

namespace torchrig::detail {

/// The last interceptor of any call that may have an unset argument. See Note [Unset weights]. It
/// lets a call overwrite one, or use its shape or a view. A conversion of one is unset too.
Interceptor& unset_guard();

/// While it lives, whatever this thread computes from an unset tensor is unset, and no error. A
/// constructor may scale its weights, or derive others from them.
class SpreadUnset : Immovable {
 public:
  [[nodiscard]] SpreadUnset();
  ~SpreadUnset();
};

}  // namespace torchrig::detail
