#include "torchrig/parallel/mean_graph.h"

#include <ATen/ATen.h>

#include "torchrig/comm/differentiable.h"
#include "torchrig/core/tensors.h"
#include "torchrig/parallel/join.h"

namespace torchrig::detail {
namespace {

bool has_graph(const OwnAndMean& gradient) {
  return gradient.own.defined() && gradient.own.requires_grad();
}

// Its inputs are the ranks' own gradients. Where one has no graph, the parameter stands in for it
// and is given zeros, so that all ranks have the node and reach the same parameters through it.
struct MeanOverRanks : torch::autograd::Function<MeanOverRanks> {
  using Context = torch::autograd::AutogradContext;
  using Tensors = torch::autograd::variable_list;

  static Tensors forward(Context* context, at::TensorList /*inputs*/,
                         const std::vector<OwnAndMean>* gradients, Team* team) {
    save_team(*context, *team);
    Tensors means;
    std::vector<double> factors;
    for (const OwnAndMean& gradient : *gradients) {
      means.push_back(gradient.mean.variable_data());
      factors.push_back(has_graph(gradient) ? 1.0 / team->size() : 0);
    }
    context->saved_data["factors"] = factors;
    return means;
  }

  static Tensors backward(Context* context, const Tensors& outputs) {
    const auto team = saved_team(*context);
    const auto factors = context->saved_data["factors"].toDoubleVector();
    Tensors parts;
    std::vector<int64_t> lengths;
    for (const at::Tensor& output : outputs) {
      parts.push_back(as_real(output.to_dense().resolve_conj()).flatten().to(outputs[0].device()));
      lengths.push_back(parts.back().numel());
    }
    Tensors sums = announced_sum(*team, at::cat(parts)).split_with_sizes(lengths);
    for (size_t i = 0; i < sums.size(); ++i) {
      at::Tensor sum = sums[i].to(outputs[i].device(), parts[i].scalar_type()) * factors[i];
      if (outputs[i].is_complex()) sum = at::view_as_complex(sum.view({-1, 2}));
      sums[i] = sum.view(outputs[i].sizes());
    }
    sums.resize(sums.size() + 2);
    return sums;
  }
};

}  // namespace

void give_means_a_graph(Team& team, const std::vector<OwnAndMean>& gradients) {
  const at::AutoGradMode with_grad(true);
  std::vector<at::Tensor> inputs;
  inputs.reserve(gradients.size());
  for (const OwnAndMean& gradient : gradients)
    inputs.push_back(has_graph(gradient) ? gradient.own.to_dense() : gradient.parameter);
  const auto means = MeanOverRanks::apply(at::TensorList(inputs), &gradients, &team);
  for (size_t i = 0; i < means.size(); ++i) gradients[i].parameter.mutable_grad() = means[i];
}

}  // namespace torchrig::detail
