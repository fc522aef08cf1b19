#include "torchrig/module/skip_init.h"

#include <unordered_map>

#include <ATen/core/dispatch/Dispatcher.h>

#include "torchrig/core/intercept.h"
#include "torchrig/module/unset_weights.h"

namespace torchrig {

// Drops the random fills of tensors that need a gradient, which is how layers initialise weights.
struct SkipInit::State : detail::Interceptor {
  void intercept(detail::OperatorCall& call) override {
    const std::string& name = call.schema().name();
    const bool is_random = name == "aten::uniform_" || name == "aten::normal_";
    if (!is_random && name != "aten::zero_" && name != "aten::fill_" && name != "aten::copy_")
      return call.proceed();
    const at::Tensor self = call.arguments()[0].toTensor();
    const void* storage = self.has_storage() ? self.storage().unsafeGetStorageImpl() : nullptr;
    if (is_random && self.requires_grad()) {
      const at::Tensor weight = self.is_view() ? at::Tensor(self._base()) : self;
      skipped.push_back(weight.unsafeGetTensorImpl());
      by_storage[storage] = skipped.back();
      detail::mark_unset(weight);
      return call.finish(self);
    }
    // This may be through an alias, such as data().
    if (storage != nullptr && by_storage.contains(storage) &&
        self.nbytes() >= self.storage().nbytes())
      detail::drop_unset_mark(by_storage[storage]);
    call.proceed();
  }

  // A constructor may have written to a part of a weight.
  ~State() override { detail::renew_unset_marks(skipped); }

  // TensorImpls, which their marks keep from reuse.
  std::vector<const void*> skipped;
  std::unordered_map<const void*, const void*> by_storage;
  detail::InterceptScope scope{*this};
};

SkipInit::SkipInit() : state_(std::make_unique<State>()) {}
SkipInit::~SkipInit() = default;

}  // namespace torchrig
