#include "torchrig/checkpoint/run_tensors.h"

#include <ATen/ATen.h>

#include "torchrig/core/share.h"
#include "torchrig/core/sparse.h"
#include "torchrig/core/storage.h"
#include "torchrig/core/tensors.h"
#include "torchrig/core/text.h"
#include "torchrig/module/tree.h"
#include "torchrig/parallel/registry.h"

namespace torchrig::detail {

RunTensors::RunTensors(const Parts& parts) {
  for (const auto& [name, part] : parts) {
    if (!part.module) continue;
    for (const auto& slot : ModuleTree(*part.module).slots)
      add(concat(name, '/', slot.name), {.tensor = slot.tensor,
                                         .is_buffer = !slot.is_parameter,
                                         .is_persistent = slot.is_persistent});
  }
  for (const auto& [name, part] : parts) {
    if (part.optimizer == nullptr) continue;
    int loose = 0;
    for (const auto& group : part.optimizer->param_groups()) {
      for (const at::Tensor& parameter : group.params()) {
        if (name_of(parameter).empty())
          add(concat(name, '/', loose++), {.tensor = parameter, .is_loose = true});
      }
    }
  }
}

void RunTensors::add(const std::string& name, const Entry& entry) {
  entries_.insert(name, entry);
  names_.emplace(entry.tensor.unsafeGetTensorImpl(), name);
}

std::vector<at::Tensor> RunTensors::parameters() const {
  std::vector<at::Tensor> all;
  for (const auto& entry : entries_) {
    if (!entry->is_buffer) all.push_back(entry->tensor);
  }
  return all;
}

std::string RunTensors::name_of(const at::Tensor& tensor) const {
  const auto found = names_.find(tensor.unsafeGetTensorImpl());
  return found != names_.end() ? found->second : "";
}

bool is_kept_equal(const at::Tensor& parameter) {
  return Claim::team_of(parameter) != nullptr || replica_of(parameter) != nullptr;
}

bool may_differ(const torch::optim::Optimizer& optimizer) {
  bool has_own = false;
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      if (Claim::team_of(parameter) != nullptr || Share::of(parameter)) return false;
      has_own = has_own || !is_kept_equal(parameter);
    }
  }
  return has_own;
}

void overwrite(const at::Tensor& tensor, const at::Tensor& saved) {
  if (const auto share = Share::of(tensor)) return share->assign(tensor, saved);
  if (!has_sparse_layout(tensor) && tensor.sizes() == saved.sizes()) {
    const c10::InferenceMode any_target;
    tensor.copy_(saved);
    return;
  }
  const c10::InferenceMode alike(tensor.is_inference());
  if (has_sparse_layout(tensor)) {
    replace_sparse_data(tensor,
                        saved.to(tensor.device(), tensor.scalar_type(), false, /*copy=*/true));
  } else {
    replace_data(tensor,
                 at::empty(saved.sizes(), saved.options().device(tensor.device())).copy_(saved));
  }
}

std::function<void()> replace_data_undoably(const at::Tensor& tensor, const at::Tensor& data) {
  auto way_back = [tensor, before = tensor.variable_data()] { replace_data(tensor, before); };
  replace_data(tensor, data);
  return way_back;
}

std::function<void()> back_up(const at::Tensor& tensor) {
  if (const auto share = Share::of(tensor); share && share->has_values()) {
    return [tensor, share,
            values = share->values().to(at::kCPU, tensor.scalar_type(), false, /*copy=*/true)] {
      share->values_to_write().copy_(values);
    };
  }
  if (tensor.is_meta() || (tensor.has_storage() && is_absent(tensor.storage()))) return [] {};
  return [tensor, values = tensor.detach().to(at::kCPU, tensor.scalar_type(), false,
                                              /*copy=*/true)] { overwrite(tensor, values); };
}

}  // namespace torchrig::detail
