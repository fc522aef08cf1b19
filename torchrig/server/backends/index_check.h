#pragma once

#include <optional>

#include "torchrig/core/intercept.h"

namespace torchrig::detail {

/// An index that is out of range ends a GPU's context, and with it every model of the process. In
/// this scope it is a c10::IndexError instead, before the operator starts, at the cost of one wait
/// for the device. On the CPU, where the operators check for themselves, the scope does nothing.
///
/// An index may be a weight, so this must be inside any scope that makes weights present.
class IndexCheck : Interceptor, Immovable {
 public:
  [[nodiscard]] explicit IndexCheck(at::Device device);

 private:
  void intercept(OperatorCall& call) override;

  std::optional<InterceptScope> scope_;
};

}  // namespace torchrig::detail
