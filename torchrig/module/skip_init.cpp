#include "torchrig/module/skip_init.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include "torchrig/core/intercept.h"

namespace torchrig {

// Drops the random fills of tensors that need a gradient, which is how layers initialise weights.
struct SkipInit::State : detail::Interceptor {
  void intercept(detail::OperatorCall& call) override {
    const std::string& name = call.schema().name();
    if (name == "aten::uniform_" || name == "aten::normal_") {
      const at::Tensor self = call.arguments()[0].toTensor();
      if (self.requires_grad()) {
        call.finish(self);
        return;
      }
    }
    call.proceed();
  }

  detail::InterceptScope scope{*this};
};

SkipInit::SkipInit() : state_(std::make_unique<State>()) {}
SkipInit::~SkipInit() = default;

}  // namespace torchrig
