#include "torchrig/cpu/smooth_chains.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "torchrig/cpu/products.h"
#include "torchrig/cpu/tuning.h"

namespace torchrig::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

at::Tensor step_in_libtorch(const Activation& activation, const at::Tensor& x,
                            const at::Tensor& y) {
  using enum ElementFunction;
  switch (activation.function) {
    case kSigmoid:
      return x.sigmoid();
    case kSilu:
      return at::silu(x);
    case kTanh:
      return x.tanh();
    case kGelu:
      return at::gelu(x);
    case kGeluTanh:
      return at::gelu(x, "tanh");
    case kSqrt:
      return x.sqrt();
    case kRsqrt:
      return x.rsqrt();
    case kAdd:
      return x + y;
    case kSubtract:
      return x - y;
    case kMultiply:
      return x * y;
    case kDivide:
      return x / y;
    default:
      return (x * activation.a) + activation.b;
  }
}

// Those of the inputs that require them.
variable_list gradients_in_libtorch(std::span<const ChainStep> steps, const variable_list& inputs,
                                    const at::Tensor& given) {
  const bool needs_graph = at::GradMode::is_enabled();
  const at::AutoGradMode recording(true);
  // One input may be made of another, and that path is not this chain's.
  variable_list values;
  variable_list wanted;
  for (const at::Tensor& input : inputs) {
    values.push_back(input.alias());
    if (input.requires_grad()) wanted.push_back(values.back());
  }
  for (const ChainStep& step : steps)
    values.push_back(step_in_libtorch(step.activation, values[step.first], values[step.second]));
  const variable_list found =
      torch::autograd::grad({values.back()}, wanted, {given}, needs_graph, needs_graph);
  variable_list all;
  auto next = found.begin();
  for (const at::Tensor& input : inputs)
    all.push_back(input.requires_grad() ? *next++ : at::Tensor());
  return all;
}

at::Tensor result_like(const at::Tensor& tensor) {
  return at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options());
}

// They differ only along a size of 1, but can decide the next operator's memory format.
at::Tensor with_libtorchs_strides(at::Tensor tensor) {
  if (tensor.is_contiguous())
    tensor.unsafeGetTensorImpl()->empty_tensor_restride(at::MemoryFormat::Contiguous);
  return tensor;
}

at::Tensor chain_result(std::span<const ChainStep> steps, at::TensorList inputs) {
  at::Tensor result = result_like(inputs[0]);
  compute_chain(steps, inputs, result);
  return with_libtorchs_strides(std::move(result));
}

// Bit i of `wanted` is for input i.
variable_list gradients_in_kernel(std::span<const ChainStep> steps, at::TensorList inputs,
                                  const at::Tensor& given, unsigned wanted) {
  const at::Tensor alike =
      given.strides() == inputs[0].strides() ? given : result_like(inputs[0]).copy_(given);
  variable_list gradients(inputs.size());
  std::array<const float*, kMostChainInputs> from{};
  std::array<float*, kMostChainInputs> to{};
  for (size_t i = 0; i < inputs.size(); ++i) {
    from[i] = inputs[i].const_data_ptr<float>();
    if ((wanted >> i & 1) != 0)
      to[i] = (gradients[i] = result_like(alike)).mutable_data_ptr<float>();
  }
  present_kernels()->chain_gradients({steps, std::span(from).first(inputs.size()), alike.numel(),
                                      alike.const_data_ptr<float>(), to});
  return gradients;
}

struct SmoothChain : torch::autograd::Function<SmoothChain> {
  struct Steps : torch::CustomClassHolder {
    explicit Steps(std::span<const ChainStep> given) : all(given.begin(), given.end()) {}
    std::vector<ChainStep> all;
  };

  static at::Tensor forward(AutogradContext* context, at::TensorList inputs,
                            std::span<const ChainStep> steps) {
    context->set_materialize_grads(false);
    context->save_for_backward(inputs.vec());
    context->saved_data["steps"] = c10::IValue::make_capsule(c10::make_intrusive<Steps>(steps));
    return chain_result(steps, inputs);
  }

  static variable_list backward(AutogradContext* context, const variable_list& given) {
    const auto& steps = static_cast<const Steps&>(*context->saved_data["steps"].toCapsule()).all;
    const variable_list inputs = context->get_saved_variables();
    if (!given[0].defined()) return variable_list(inputs.size() + 1);
    unsigned wanted = 0;
    for (size_t i = 0; i < inputs.size(); ++i) wanted |= context->needs_input_grad(i) ? 1U << i : 0;
    variable_list gradients = !at::GradMode::is_enabled() && suit_training_kernels(inputs) &&
                                      is_plain_float(given[0]) && !given[0]._fw_grad(0).defined()
                                  ? gradients_in_kernel(steps, inputs, given[0], wanted)
                                  : gradients_in_libtorch(steps, inputs, given[0]);
    gradients.emplace_back();
    return gradients;
  }
};

// LibTorch's tanh form of GELU takes three times as long as its exact one.
constexpr std::array kGeluTanhChain{ChainStep{{ElementFunction::kGeluTanh}}};

at::Tensor fast_gelu(c10::DispatchKeySet keys, const at::Tensor& x, std::string_view form) {
  return form == "tanh" && suit_training_kernels(x)
             ? chain_result(kGeluTanhChain, x)
             : at::_ops::gelu::redispatch(to_backend(keys), x, form);
}

at::Tensor fast_gelu_backward(c10::DispatchKeySet keys, const at::Tensor& given,
                              const at::Tensor& x, std::string_view form) {
  return form == "tanh" && suit_training_kernels({x, given})
             ? gradients_in_kernel(kGeluTanhChain, x, given, 1)[0]
             : at::_ops::gelu_backward::redispatch(to_backend(keys), given, x, form);
}

// As for the products.
TORCH_LIBRARY_IMPL(aten, BackendSelect, library) {
  library.impl("gelu", TORCH_FN(fast_gelu));
  library.impl("gelu_backward", TORCH_FN(fast_gelu_backward));
}

}  // namespace

bool suit_training_kernels(at::TensorList tensors) {
  return has_fast_kernels() && present_kernels() != nullptr &&
         std::ranges::all_of(tensors, [&](const at::Tensor& each) {
           return is_plain_float(each) && !each._fw_grad(0).defined() && each.numel() > 0 &&
                  each.is_non_overlapping_and_dense() && each.sizes() == tensors[0].sizes() &&
                  each.strides() == tensors[0].strides();
         });
}

at::Tensor differentiable_chain(std::span<const ChainStep> steps, at::TensorList inputs) {
  return SmoothChain::apply(inputs, steps);
}

}  // namespace torchrig::detail
