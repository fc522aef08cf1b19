#pragma once

#include <optional>
#include <span>

#include "torchrig/core/intercept.h"
#include "torchrig/variants/changes.h"

// Note [Adaptation]
// A variant runs its base's code on its base's weights. Each operator that is given a changed
// weight is adapted. A linear layer or an embedding makes the base's result for the whole batch,
// and then each group of rows gets its own update, so nothing is merged. Any other operator gets
// the variant's tensor in place of the base's, merged for that call if need be, which serves one
// group only. Transposes and conversions pass, and their results stand for the weight.
namespace torchrig::detail {

/// The operator's result, with the changes. If that is empty, the caller runs the operator, on
/// arguments that may have been replaced.
std::optional<c10::IValue> adapt(const Changes& changes, const c10::OperatorHandle& op,
                                 std::span<c10::IValue> arguments);

/// Adapts this thread's operators until the scope ends. Scopes that make weights present, such as a
/// Pipeline, must be inside it. They see the operators that it runs.
class Adaptation : Interceptor, Immovable {
 public:
  [[nodiscard]] explicit Adaptation(const Changes& changes) : changes_(changes), scope_(*this) {}

 private:
  void intercept(OperatorCall& call) override;

  const Changes& changes_;
  InterceptScope scope_;
};

}  // namespace torchrig::detail
