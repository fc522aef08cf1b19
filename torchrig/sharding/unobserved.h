#pragma once

#include <ATen/core/grad_mode.h>
#include <c10/core/InferenceMode.h>

#include "torchrig/core/intercept.h"

namespace torchrig::detail {

/// For our own work in the middle of a program's: no interceptor, autograd or autocast sees it, and
/// its tensors are ordinary ones.
class Unobserved : Immovable {
 private:
  NoInterception hidden_;
  c10::InferenceMode ordinary_{false};
  at::NoGradGuard no_grad_;
  c10::impl::ExcludeDispatchKeyGuard exact_{c10::autocast_dispatch_keyset};
};

}  // namespace torchrig::detail
