#pragma once

#include <memory>
#include <span>
#include <vector>

#include <ATen/core/ivalue.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include "torchrig/core/scope.h"

namespace c10 {
class OperatorHandle;
struct FunctionSchema;
}  // namespace c10

namespace torchrig::detail {

class Interceptor;

/// One operator call, seen before autograd and autocast.
class OperatorCall {
 public:
  OperatorCall(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
               std::vector<c10::IValue>& stack, c10::ArrayRef<Interceptor*> chain,
               Interceptor* last)
      : op_(op), keys_(keys), stack_(stack), chain_(chain), last_(last) {}

  const c10::OperatorHandle& op() const { return op_; }
  const c10::FunctionSchema& schema() const;

  /// Valid until the call has run.
  std::span<c10::IValue> arguments() const;

  /// Valid once it has.
  std::span<c10::IValue> results() const;

  /// Runs the operator. The operators that it calls itself are not intercepted.
  void proceed();

  /// Runs the operator, and shows `watcher` the operators that it calls itself.
  void proceed_watched_by(Interceptor& watcher);

  /// Ends the call with this result, in place of running it.
  void finish(c10::IValue result);

 private:
  const c10::OperatorHandle& op_;
  c10::DispatchKeySet keys_;
  std::vector<c10::IValue>& stack_;
  c10::ArrayRef<Interceptor*> chain_;
  Interceptor* last_;  ///< May be null.
  Interceptor* watcher_ = nullptr;
};

/// The arguments that a call writes to, with the running statistics of a norm that is training.
std::vector<at::Tensor> tensors_written_by(const OperatorCall& call);

/// Stands in for the forward hooks that C++ modules lack.
class Interceptor {
 public:
  virtual ~Interceptor() = default;
  /// Must proceed with the call, finish it, or throw. Operators used in here are not intercepted.
  virtual void intercept(OperatorCall& call) = 0;

  /// Whether it always proceeds, with the arguments as they are.
  virtual bool only_watches() const { return false; }
  /// Itself, if code that ran in its scope must be in it again when backward reruns that code.
  virtual std::shared_ptr<Interceptor> for_recomputation() { return nullptr; }
  /// Called whenever one of its scopes ends.
  virtual void leave() noexcept {}
};

/// The for_recomputation() of each interceptor that this thread is in, outermost first.
std::vector<std::shared_ptr<Interceptor>> interceptors_for_recomputation();

bool is_in_intercept_scope();

/// Whether the operators of this tensor, and of views that are taken later, are checked for unset
/// and frozen weights outside any scope too.
void intercept_always(const at::Tensor& tensor, bool enabled);

/// Shows `interceptor` every operator of this thread, and of the autograd and TorchScript threads
/// that work for it, until the scope ends.
///
/// Note [Order of interceptors]
/// Those that only watch see a call first, so none misses a call that another finishes. Within each
/// of the two kinds, outer scopes come before inner ones.
class InterceptScope : Immovable {
 public:
  [[nodiscard]] explicit InterceptScope(Interceptor& interceptor);
  ~InterceptScope() { interceptor_.leave(); }

 private:
  Interceptor& interceptor_;
  c10::DebugInfoGuard chain_;
  c10::impl::IncludeDispatchKeyGuard key_;
};

/// Hides this thread's operators from all interceptors until the scope ends.
class NoInterception : Immovable {
 public:
  [[nodiscard]] NoInterception() : key_(c10::DispatchKey::DeferredInit) {}

 private:
  c10::impl::ExcludeDispatchKeyGuard key_;
};

/// Undoes that until the scope ends, as an interceptor does whose own operators are to be seen.
class WithInterception : Immovable {
 public:
  [[nodiscard]] WithInterception()
      : keys_(c10::impl::tls_local_dispatch_key_set().included_,
              c10::impl::tls_local_dispatch_key_set().excluded_.remove(
                  c10::DispatchKey::DeferredInit)) {}

 private:
  c10::impl::ForceDispatchKeyGuard keys_;
};

}  // namespace torchrig::detail
