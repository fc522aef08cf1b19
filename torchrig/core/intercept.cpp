#include "torchrig/core/intercept.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "torchrig/core/frozen.h"
#include "torchrig/core/private_access.h"
#include "torchrig/core/text.h"
#include "torchrig/core/unset.h"
#include "torchrig/core/unset_guard.h"

namespace torchrig::detail {

template struct Expose<struct KeysOfTensor, &c10::TensorImpl::key_set_>;

namespace {

// A key above autograd that LibTorch reserves for use from outside.
constexpr auto kInterceptKey = c10::DispatchKey::DeferredInit;

// Debug info is the one thread-local slot that LibTorch carries to its own threads. LibTorch
// itself uses this kind only in its tests.
c10::DebugInfoKind chain_kind() {
  return c10::DebugInfoKind::TEST_INFO_2;
}

// The interceptors that are on, in the order in which they see a call. It never changes once made,
// so any thread may read it.
struct Chain : c10::DebugInfoBase {
  std::vector<Interceptor*> interceptors;
};

const Chain* current_chain() {
  return static_cast<const Chain*>(c10::ThreadLocalDebugInfo::get(chain_kind()));
}

void on_operator(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                 torch::jit::Stack* stack) {
  const bool is_in_scope = is_in_intercept_scope();
  const NoInterception hidden;
  const Chain* chain = is_in_scope ? current_chain() : nullptr;
  OperatorCall call(op, keys, *stack,
                    chain != nullptr ? chain->interceptors : c10::ArrayRef<Interceptor*>(),
                    !is_in_scope || any_is_unset() ? &unset_guard() : nullptr);
  require_unfrozen(call);
  call.proceed();
}

void register_fallback() {
  // Never freed: operators may run during static destruction. Volatile, so that leak checkers
  // still find the pointer.
  [[maybe_unused]] static const torch::Library* volatile library = [] {
    auto made = std::make_unique<torch::Library>(torch::Library::IMPL, "_", kInterceptKey,
                                                 "torchrig", __LINE__);
    try {
      made->fallback(torch::CppFunction::makeFromBoxedFunction<&on_operator>());
    } catch (const c10::Error& error) {
      fail(
          "torchrig intercepts operators through the dispatch key DeferredInit, but another "
          "library in this process (torchdistx, or a second copy of torchrig) has taken it. "
          "Load only one of them.\n",
          reason(error));
    }
    return made.release();
  }();
}

std::shared_ptr<Chain> extend_chain(const Chain* outer, Interceptor& interceptor) {
  register_fallback();
  auto chain = outer != nullptr ? std::make_shared<Chain>(*outer) : std::make_shared<Chain>();
  // See Note [Order of interceptors].
  auto& list = chain->interceptors;
  list.insert(interceptor.only_watches()
                  ? std::ranges::find_if_not(list, &Interceptor::only_watches)
                  : list.end(),
              &interceptor);
  return chain;
}

}  // namespace

const c10::FunctionSchema& OperatorCall::schema() const {
  return op_.schema();
}

std::span<c10::IValue> OperatorCall::arguments() const {
  const size_t count = schema().arguments().size();
  return {stack_.data() + (stack_.size() - count), count};
}

std::span<c10::IValue> OperatorCall::results() const {
  return std::span(stack_).last(schema().returns().size());
}

void OperatorCall::proceed() {
  if (!chain_.empty()) {
    Interceptor* next = chain_.front();
    chain_ = chain_.slice(1);
    next->intercept(*this);
    return;
  }
  if (last_ != nullptr) return std::exchange(last_, nullptr)->intercept(*this);
  const auto below = keys_ & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kInterceptKey);
  if (watcher_ == nullptr) {
    op_.redispatchBoxed(below, &stack_);
    return;
  }
  const c10::DebugInfoGuard chain(chain_kind(), extend_chain(nullptr, *watcher_));
  const WithInterception visible;
  op_.redispatchBoxed(below, &stack_);
}

void OperatorCall::proceed_watched_by(Interceptor& watcher) {
  watcher_ = &watcher;
  proceed();
}

void OperatorCall::finish(c10::IValue result) {
  stack_.resize(stack_.size() - schema().arguments().size());
  stack_.push_back(std::move(result));
}

std::vector<at::Tensor> tensors_written_by(const OperatorCall& call) {
  const auto& formals = call.schema().arguments();
  const auto updates_statistics = [&] {
    return std::ranges::any_of(std::array{"training", "use_input_stats"}, [&](const char* name) {
      const auto flag = call.schema().argumentIndexWithName(name);
      return flag && call.arguments()[*flag].isBool() && call.arguments()[*flag].toBool();
    });
  };
  std::vector<at::Tensor> written;
  for (size_t i = 0; i < formals.size(); ++i) {
    const c10::AliasInfo* alias = formals[i].alias_info();
    if ((alias == nullptr || !alias->isWrite()) &&
        !(formals[i].name().starts_with("running_") && updates_statistics()))
      continue;
    const c10::IValue& value = call.arguments()[i];
    for (const c10::IValue& item : value.isList() ? value.toListRef() : c10::ArrayRef(value)) {
      if (item.isTensor() && item.toTensor().defined() && item.toTensor().has_storage())
        written.push_back(item.toTensor());
    }
  }
  return written;
}

std::vector<std::shared_ptr<Interceptor>> interceptors_for_recomputation() {
  std::vector<std::shared_ptr<Interceptor>> kept;
  if (const Chain* chain = current_chain()) {
    for (Interceptor* interceptor : chain->interceptors) {
      if (auto shared = interceptor->for_recomputation()) kept.push_back(std::move(shared));
    }
  }
  return kept;
}

bool is_in_intercept_scope() {
  return c10::impl::tls_is_dispatch_key_included(kInterceptKey);
}

void intercept_always(const at::Tensor& tensor, bool enabled) {
  c10::DispatchKeySet& keys = tensor.unsafeGetTensorImpl()->*member_of(MemberTag<KeysOfTensor>());
  if (keys.has(kInterceptKey) == enabled) return;
  register_fallback();
  keys = enabled ? keys.add(kInterceptKey) : keys.remove(kInterceptKey);
}

InterceptScope::InterceptScope(Interceptor& interceptor)
    : interceptor_(interceptor),
      chain_(chain_kind(), extend_chain(current_chain(), interceptor)),
      key_(kInterceptKey) {}

}  // namespace torchrig::detail
