#include "torchrig/pool/pipeline.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include "torchrig/inference/fused_operators.h"

namespace torchrig::detail {

void Pipeline::intercept(OperatorCall& call) {
  // Each of its layers may fit where all at once do not.
  if (source_.streams() && is_joined_linear(call.op())) return call.finish({});
  const std::vector<Region*> regions = weights_.among(call.arguments());
  if (regions.empty()) return call.proceed();
  if (regions.size() == 1 && look_up_early(call, *regions[0])) return;
  const AtExit done([&] { source_.let_go(regions); });
  source_.hold(regions);
  for (const at::Tensor& tensor : tensors_written_by(call)) {
    if (Region* region = weights_.find(tensor)) source_.note_write(*region);
  }
  call.proceed();
}

// An embedding is often a model's first operator, and uses a few rows of its largest weight.
bool Pipeline::look_up_early(OperatorCall& call, Region& table) {
  if (call.schema().name() != "aten::embedding" || !call.schema().overload_name().empty() ||
      at::GradMode::is_enabled() || source_.streams())
    return false;
  const at::Tensor& indices = call.arguments()[1].toTensor();
  if (weights_.find(indices) != nullptr) return false;
  at::Tensor rows = source_.look_up_early(table, call.arguments()[0].toTensor(), indices);
  if (!rows.defined()) return false;
  call.finish(std::move(rows));
  return true;
}

}  // namespace torchrig::detail
