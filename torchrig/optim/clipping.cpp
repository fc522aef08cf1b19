#include "torchrig/optim/clipping.h"

#include <ATen/ATen.h>

#include "torchrig/core/gradients.h"
#include "torchrig/core/text.h"

namespace torchrig::detail {

at::Tensor clip_by_norm(Reducer& reducer, double max_norm, double norm_type, bool are_untouched) {
  if (!(max_norm >= 0) || !(norm_type > 0)) {
    fail("clip_grad_norm needs max_norm >= 0 and norm_type > 0, but got ", max_norm, " and ",
         norm_type, '.');
  }
  const Reducer::Gradients own = reducer.gradients(are_untouched && norm_type == 2);
  const std::vector<at::Tensor>& gradients = own.tensors;
  std::vector<at::Tensor> norms;
  std::vector<at::Tensor> unknown;
  for (size_t i = 0; i < gradients.size(); ++i) {
    const at::Tensor norm = own.norms.empty() ? at::Tensor() : own.norms[i];
    (norm.defined() ? norms.push_back(norm) : unknown.push_back(gradients[i]));
  }
  if (const std::vector<at::Tensor> values = gradient_values(unknown); !values.empty())
    std::ranges::move(at::_foreach_norm(values, norm_type), std::back_inserter(norms));
  at::Tensor total = at::zeros({}, gradients.empty() ? at::kCPU : gradients[0].device());
  if (!norms.empty()) {
    for (at::Tensor& norm : norms) norm = norm.to(total.device());
    total = at::linalg_vector_norm(at::stack(norms), norm_type);
  }
  total = reducer.whole_norm(total, norm_type);
  const at::Tensor factor = (max_norm / (total + 1e-6)).clamp_max(1);
  // On the CPU the factor is free to read, and a factor of one saves a pass over the gradients.
  if (!factor.is_cpu() || factor.item<double>() != 1) reducer.scale(own, factor);
  return total;
}

void clip_by_value(Reducer& reducer, double max_value) {
  if (!(max_value >= 0)) fail("clip_grad_value needs max_value >= 0, but got ", max_value, '.');
  for (const at::Tensor& tensor : gradient_values(reducer.gradients(false).tensors))
    tensor.clamp_(-max_value, max_value);
}

}  // namespace torchrig::detail
