#include "torchrig/optim/clipping.h"

#include <ATen/ATen.h>

#include "torchrig/core/text.h"
#include "torchrig/distributed/job.h"

namespace torchrig::detail {
namespace {

// Repeated indices of a sparse gradient must be added up before its values mean anything.
std::vector<at::Tensor> values_to_clip(at::TensorList gradients) {
  std::vector<at::Tensor> values;
  for (const at::Tensor& gradient : gradients) {
    if (gradient.is_sparse() && !gradient.is_coalesced()) gradient.copy_(gradient.coalesce());
    const at::Tensor dense = gradient.is_sparse() ? gradient._values() : gradient;
    if (dense.numel() > 0) values.push_back(dense);
  }
  return values;
}

}  // namespace

Clipping find_clipping(at::TensorList gradients, double max_norm, double norm_type,
                       const KnownNorm& known, Job* job) {
  if (!(max_norm >= 0) || !(norm_type > 0)) {
    fail("clip_grad_norm needs max_norm >= 0 and norm_type > 0, but got ", max_norm, " and ",
         norm_type, '.');
  }
  std::vector<at::Tensor> norms;
  std::vector<at::Tensor> unknown;
  for (size_t i = 0; i < gradients.size(); ++i) {
    const at::Tensor norm = norm_type == 2 ? known(i) : at::Tensor();
    (norm.defined() ? norms.push_back(norm) : unknown.push_back(gradients[i]));
  }
  if (const std::vector<at::Tensor> values = values_to_clip(unknown); !values.empty())
    std::ranges::move(at::_foreach_norm(values, norm_type), std::back_inserter(norms));
  at::Tensor total = at::zeros({}, gradients.empty() ? at::kCPU : gradients[0].device());
  if (!norms.empty()) {
    for (at::Tensor& norm : norms) norm = norm.to(total.device());
    total = at::linalg_vector_norm(at::stack(norms), norm_type);
  }
  if (job != nullptr) {
    const at::Tensor all = job->all_gather("clip_grad_norm", total.to(at::kDouble));
    total = at::linalg_vector_norm(all, norm_type)
                .to(gradients.empty() ? at::kFloat : gradients[0].scalar_type());
  }
  const at::Tensor factor = (max_norm / (total + 1e-6)).clamp_max(1);
  // On the CPU the factor is free to read, and a factor of one saves a pass over the gradients.
  return {total, factor.is_cpu() && factor.item<double>() == 1 ? at::Tensor() : factor};
}

void scale_gradients(at::TensorList gradients, const at::Tensor& factor) {
  if (!factor.defined()) return;
  for (const at::Tensor& tensor : values_to_clip(gradients))
    tensor.mul_(factor.to(tensor.device()));
}

void clip_by_value(at::TensorList gradients, double max_value) {
  if (!(max_value >= 0)) fail("clip_grad_value needs max_value >= 0, but got ", max_value, '.');
  for (const at::Tensor& tensor : values_to_clip(gradients)) tensor.clamp_(-max_value, max_value);
}

}  // namespace torchrig::detail
