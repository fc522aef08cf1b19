#include "torchrig/exported/compiled_program.h"

#include "torchrig/graph/aliases.h"
#include "torchrig/inference/compilation.h"

namespace torchrig::detail {

CompiledProgram::CompiledProgram(Graph graph, const Values& values,
                                 std::shared_ptr<const Layers> layers,
                                 std::vector<bool> is_training,
                                 const std::vector<std::string>& disabled_passes) {
  const std::vector<Operand> outputs = graph.outputs;
  compile_for_inference(graph, values, is_training, disabled_passes);
  if (TokenPlan plan(graph, values); !plan.uses.empty()) token_plan_ = std::move(plan);
  for (size_t i = 0; i < graph.inputs.size(); ++i) {
    const ValueInfo& input = values[graph.inputs[i]];
    if (input.sizes.size() == 4 && !input.outlives_call) images_.push_back(i);
  }
  const std::vector<bool> is_given = Aliases(graph, values).aliases_of(graph.inputs);
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!outputs[i].reads_value() || is_given[graph.outputs[i].value]) continue;
    const ValueInfo& example = values[outputs[i].value];
    // An output's sizes may be those of the inputs over a large stride.
    if (example.strides.size() > 1)
      layouts_.push_back({i, example.strides.size(), InputLayout(example, 1000003)});
  }
  setting_ = std::make_shared<CallSetting>(CallSetting{std::make_shared<Graph>(std::move(graph)),
                                                       std::move(layers), values.size(), at::kCPU,
                                                       std::move(is_training)});
}

std::vector<c10::IValue> CompiledProgram::run(std::vector<c10::IValue> inputs,
                                              std::shared_ptr<const Changes> changes) const {
  const auto is_channels_last = [](const at::Tensor& tensor) {
    return tensor.dim() == 4 && tensor.suggest_memory_format() == at::MemoryFormat::ChannelsLast;
  };
  const bool keeps_channels_last = std::ranges::any_of(
      images_, [&](size_t i) { return is_channels_last(inputs[i].toTensor()); });
  const at::NoGradGuard no_grad;
  const RealTokens* const tokens = RealTokens::current();
  const TokenPlan* const plan =
      token_plan_ && tokens != nullptr && tokens->fits(inputs[token_plan_->mask_place].toTensor())
          ? &*token_plan_
          : nullptr;
  const auto adapted =
      changes || plan != nullptr ? std::make_shared<CallSetting>(*setting_) : nullptr;
  if (adapted) {
    adapted->changes = std::move(changes);
    adapted->token_plan = plan;
  }
  std::vector<c10::IValue> outputs = interpret(adapted ? adapted : setting_, std::move(inputs));
  for (const auto& [place, dims, layout] : layouts_) {
    if (!outputs[place].isTensor()) continue;
    const at::Tensor& output = outputs[place].toTensor();
    if (output.defined() && output.layout() == at::kStrided && output.sizes().size() == dims &&
        !layout.has_its_order(output) && !(keeps_channels_last && is_channels_last(output)))
      outputs[place] = layout.arranged(output);
  }
  return outputs;
}

}  // namespace torchrig::detail
