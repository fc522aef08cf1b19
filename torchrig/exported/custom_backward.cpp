#include "torchrig/exported/custom_backward.h"

#include <torch/csrc/autograd/custom_function.h>

#include "torchrig/core/text.h"

namespace torchrig::detail {
namespace {

// What a node keeps for backward. Autograd has the tensors, so that its hooks see them.
struct KeptForBackward : torch::CustomClassHolder {
  BackwardFunction function;
  /// With an undefined tensor in the place of each that autograd has.
  std::vector<c10::IValue> saved;
};

struct GivenResults {
  const std::vector<at::Tensor>* results;
  c10::intrusive_ptr<KeptForBackward> kept;
};

struct ExportedFunction : torch::autograd::Function<ExportedFunction> {
  using Context = torch::autograd::AutogradContext;
  using Tensors = torch::autograd::variable_list;

  static Tensors forward(Context* context, at::TensorList /*inputs*/, const GivenResults& given) {
    Tensors outputs;
    for (const at::Tensor& result : *given.results) outputs.push_back(result.detach());
    Tensors saved;
    for (c10::IValue& value : given.kept->saved) {
      if (!value.isTensor()) continue;
      saved.push_back(std::exchange(value, at::Tensor()).toTensor());
      // A gradient of the gradient must flow through this node again.
      for (size_t i = 0; i < outputs.size(); ++i) {
        if (saved.back().is_same((*given.results)[i])) saved.back() = outputs[i];
      }
    }
    context->save_for_backward(saved);
    context->saved_data["kept"] = c10::IValue::make_capsule(given.kept);
    return outputs;
  }

  static Tensors backward(Context* context, const Tensors& gradients) {
    const auto kept = c10::static_intrusive_pointer_cast<KeptForBackward>(
        context->saved_data.at("kept").toCapsule());
    std::vector<c10::IValue> arguments(gradients.begin(), gradients.end());
    const Tensors saved = context->get_saved_variables();
    auto next = saved.begin();
    for (const c10::IValue& value : kept->saved)
      arguments.push_back(value.isTensor() ? c10::IValue(*next++) : value);
    Tensors results;
    for (const c10::IValue& value : kept->function(std::move(arguments)))
      results.push_back(value.isTensor() ? value.toTensor() : at::Tensor());
    results.emplace_back();
    return results;
  }
};

}  // namespace

std::vector<at::Tensor> with_backward(const std::vector<at::Tensor>& results,
                                      const std::vector<at::Tensor>& inputs,
                                      std::span<const c10::IValue> saved,
                                      BackwardFunction backward) {
  if (!at::GradMode::is_enabled()) return results;
  const auto kept = c10::make_intrusive<KeptForBackward>();
  kept->function = std::move(backward);
  kept->saved.assign(saved.begin(), saved.end());
  return ExportedFunction::apply(at::TensorList(inputs), GivenResults{&results, kept});
}

std::vector<at::Tensor> with_refused_backward(const std::vector<at::Tensor>& results,
                                              const std::vector<at::Tensor>& inputs,
                                              const std::string& message) {
  return with_backward(
      results, inputs, {},
      [message](const auto& /*values*/) -> std::vector<c10::IValue> { fail(message); });
}

}  // namespace torchrig::detail
