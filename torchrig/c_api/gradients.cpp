#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/l1_loss.h>
#include <ATen/ops/mse_loss.h>
#include <torch/csrc/autograd/autograd.h>

#include "torchrig/c_api/tensor.h"
#include "torchrig/core/tensors.h"

namespace torchrig::c_api {
namespace {

const at::Tensor& recorded_output(const torchrig_tensor* output, ArgumentName name) {
  const at::Tensor& value = checked(output, name).value;
  if (!value.requires_grad())
    fail(name,
         " has no gradient. It must come from a call with TORCHRIG_RECORD, and depend on a "
         "trainable weight, or on an input that torchrig_tensor_set_requires_grad() has marked.");
  return value;
}

// Undefined for the gradient 1. Autograd may keep it as the gradient of a weight.
at::Tensor gradient_for(const at::Tensor& output, const torchrig_tensor* given, ArgumentName name) {
  if (given == nullptr) {
    if (output.numel() != 1)
      fail(name, " is null, but its output has the sizes ", output.sizes(),
           ". Give a gradient of those sizes, or use torchrig_loss().");
    return {};
  }
  if (checked(given, name).value.sizes() != output.sizes())
    fail(name, " has the sizes ", given->value.sizes(), ", but its output has ", output.sizes(),
         ". Make them the same.");
  return given->to_keep(output.device());
}

at::Tensor mean_loss(std::string_view name, const at::Tensor& output, const at::Tensor& target) {
  if (name == "cross_entropy")
    return at::cross_entropy_loss(output,
                                  target.is_floating_point() ? target : target.to(at::kLong));
  if (name != "mse" && name != "l1")
    fail("There is no loss ", quote(name), ". Use mse, l1 or cross_entropy.");
  // Broadcasting would give a wrong loss with no error.
  if (output.sizes() != target.sizes() || output.dtype() != target.dtype())
    fail("`output` is ", detail::dtype_name(output.scalar_type()), ' ', output.sizes(),
         ", but `target` is ", detail::dtype_name(target.scalar_type()), ' ', target.sizes(),
         ". Make them the same.");
  return name == "mse" ? at::mse_loss(output, target) : at::l1_loss(output, target);
}

}  // namespace
}  // namespace torchrig::c_api

using namespace torchrig::c_api;

torchrig_status torchrig_tensor_set_requires_grad(torchrig_tensor* tensor, int32_t is_required) {
  return guarded(__func__, [&] {
    const at::Tensor& value = checked(tensor, "tensor").value;
    if (!value.is_leaf())
      fail(
          "The tensor is the result of a recorded call, which settles whether it has a gradient. "
          "Mark that call's inputs.");
    value.requires_grad_(is_required != 0);
    value.mutable_grad().reset();
  });
}

torchrig_status torchrig_tensor_grad(const torchrig_tensor* tensor, torchrig_tensor** gradient) {
  return guarded(__func__, [&] {
    torchrig_tensor*& made = result(gradient, "gradient");
    const at::Tensor& value = checked(tensor, "tensor").value;
    if (!value.is_leaf() || !value.requires_grad())
      fail(
          "Only a trainable weight, or an input that torchrig_tensor_set_requires_grad() has "
          "marked, keeps a gradient.");
    if (value.grad().defined()) give_tensor(value.grad().detach().clone(), made);
  });
}

torchrig_status torchrig_loss(const char* name, const torchrig_tensor* output,
                              const torchrig_tensor* target, torchrig_tensor** loss) {
  return guarded(__func__, [&] {
    torchrig_tensor*& made = result(loss, "loss");
    const at::AutoGradMode records(true);
    const at::Device device = checked(output, "output").value.device();
    give_tensor(mean_loss(required(name, "name"), output->to_keep(device),
                          checked(target, "target").to_keep(device)),
                made);
  });
}

torchrig_status torchrig_backward(const torchrig_tensor* const* outputs,
                                  const torchrig_tensor* const* output_gradients, size_t count) {
  return guarded(__func__, [&] {
    if (count == 0) fail("`count` is 0. Give at least one output.");
    std::vector<at::Tensor> roots;
    std::vector<at::Tensor> gradients;
    for (const torchrig_tensor* output : required(outputs, count, "outputs")) {
      const int64_t i = std::ssize(roots);
      roots.push_back(recorded_output(output, {"outputs", i}));
      gradients.push_back(gradient_for(roots.back(),
                                       output_gradients == nullptr ? nullptr : output_gradients[i],
                                       {"output_gradients", i}));
    }
    torch::autograd::backward(roots, gradients);
  });
}

torchrig_status torchrig_gradients(const torchrig_tensor* output,
                                   const torchrig_tensor* output_gradient,
                                   const torchrig_tensor* const* inputs,
                                   torchrig_tensor** gradients, size_t count, uint32_t flags) {
  return guarded(__func__, [&] {
    const auto places = results(gradients, count, "gradients", inputs, count);
    if (count == 0) fail("`count` is 0. Give at least one input.");
    const bool records = is_recorded(flags);
    const at::AutoGradMode mode(records);
    const at::Tensor& root = recorded_output(output, "output");
    std::vector<at::Tensor> leaves;
    for (const torchrig_tensor* input : required(inputs, count, "inputs")) {
      const ArgumentName name("inputs", std::ssize(leaves));
      leaves.push_back(checked(input, name).value);
      if (!leaves.back().requires_grad())
        fail(
            name,
            " has no gradient. Call torchrig_tensor_set_requires_grad() before the recorded call.");
    }
    std::vector<at::Tensor> found = torch::autograd::grad(
        {root}, leaves, {gradient_for(root, output_gradient, "output_gradient")},
        /*retain_graph=*/true,
        /*create_graph=*/records, /*allow_unused=*/true);
    for (int64_t i = 0; i < std::ssize(found); ++i) {
      if (!found[i].defined())
        fail("`output` does not depend on ", ArgumentName("inputs", i),
             ". Give the handle that the recorded call got, and mark it before that call.");
    }
    give_tensors(found, places);
  });
}
