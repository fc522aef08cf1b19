#include "torchrig/module/skip_init.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include "torchrig/core/intercept.h"
#include "torchrig/core/unset.h"
#include "torchrig/core/unset_guard.h"

namespace torchrig {

// Drops the random fills of tensors that need a gradient, which is how layers initialise weights.
struct SkipInit::State : detail::Interceptor {
  void intercept(detail::OperatorCall& call) override {
    const std::string& name = call.schema().name();
    if (name != "aten::uniform_" && name != "aten::normal_") return call.proceed();
    const at::Tensor self = call.arguments()[0].toTensor();
    const bool skips =
        self.requires_grad() &&
        (self.is_meta() || detail::mark_unset(self.is_view() ? at::Tensor(self._base()) : self));
    skips ? call.finish(self) : call.proceed();
  }

  detail::SpreadUnset spread;
  detail::InterceptScope scope{*this};
};

SkipInit::SkipInit() : state_(std::make_unique<State>()) {}
SkipInit::~SkipInit() = default;

}  // namespace torchrig
