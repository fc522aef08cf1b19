#include "torchrig/exported/interpreter.h"

#include <ATen/ATen.h>
#include <ATen/ScalarOps.h>
#include <ATen/autocast_mode.h>

#include "torchrig/core/autocast_state.h"
#include "torchrig/core/intercept.h"
#include "torchrig/core/text.h"
#include "torchrig/core/values.h"
#include "torchrig/exported/custom_backward.h"
#include "torchrig/exported/token_forms.h"
#include "torchrig/exported/transforms.h"
#include "torchrig/module/recompute.h"
#include "torchrig/variants/adaptation.h"

namespace torchrig::detail {
namespace {

using Stack = std::vector<c10::IValue>;

// The values of one run. It belongs to the thread that makes it.
class Frame {
 public:
  explicit Frame(const std::shared_ptr<const CallSetting>& setting)
      : setting_(setting), values_(setting->value_count) {}

  // Replaces the graph's inputs on `stack` with its outputs.
  void run(const Graph& graph, Stack& stack) {
    for (size_t i = 0; i < graph.inputs.size(); ++i) values_[graph.inputs[i]] = std::move(stack[i]);
    std::optional<TokenForms> forms;
    if (setting_->token_plan != nullptr && &graph == setting_->graph.get())
      forms.emplace(*setting_->token_plan, *RealTokens::current(), values_);
    for (const Node& node : graph.nodes) {
      try {
        if (forms) forms->before(node, &node - graph.nodes.data());
        step(node, stack);
        if (forms) forms->after(node);
      } catch (c10::Error& error) {
        if (node.graphs.empty())
          error.add_context(
              concat("in the exported program, at ", setting_->layers->describe(node.layer())));
        throw;
      }
    }
    if (forms) forms->provide(graph.outputs, /*packed=*/false);
    stack.clear();
    for (const Operand& output : graph.outputs) stack.push_back(make(output, true));
    for (const ValueId input : graph.inputs) values_[input] = {};
    for (const Operand& output : graph.outputs) {
      if (output.reads_value()) values_[output.value] = {};
    }
  }

 private:
  c10::IValue make(const Operand& operand, bool training) const {
    switch (operand.kind) {
      case Operand::Kind::Constant:
        return operand.constant;
      case Operand::Kind::Value:
        return values_[operand.value];
      case Operand::Kind::AsTensor:
        return at::native::wrapped_scalar_tensor(number(operand));
      case Operand::Kind::AsNumber:
        return number(operand);
      case Operand::Kind::AsDouble:
        return number(operand).toDouble();
      case Operand::Kind::Device:
        return setting_->device;
      case Operand::Kind::ByMode:
        return make(operand.items[training ? 0 : 1], training);
      case Operand::Kind::List:
        break;
    }
    const List list(operand.item_type);
    list.reserve(operand.items.size());
    for (const Operand& item : operand.items) list.push_back(make(item, training));
    return list;
  }

  at::Scalar number(const Operand& operand) const {
    const c10::IValue& value = values_[operand.value];
    return value.isTensor() ? value.toTensor().item() : value.toScalar();
  }

  void step(const Node& node, Stack& stack) {
    const bool training = setting_->is_training[node.layer()];
    stack.clear();
    if (node.in_eval && !training) {
      stack.push_back(make(*node.in_eval, training));
    } else {
      for (const Operand& operand : node.operands) stack.push_back(make(operand, training));
      call(node, stack);
    }
    if (!node.replaced.empty() && stack[0].isNone()) {
      for (const Node& replaced : node.replaced) step(replaced, stack);
    } else {
      for (size_t i = 0; i < std::min(stack.size(), node.results.size()); ++i)
        store(node, node.results[i], stack[i]);
    }
    for (const ValueId value : node.last_uses) values_[value] = {};
  }

  void store(const Node& node, const Result& result, c10::IValue& value) {
    if (result.values.empty()) return;
    if (!result.is_list) {
      values_[result.values[0]] = std::move(value);
      return;
    }
    const auto items = value.toListRef();
    if (items.size() != result.values.size()) {
      fail("In the exported program, ", setting_->layers->describe(node.layer()), " made ",
           items.size(), " tensors where it made ", result.values.size(),
           " at export. Give it inputs of the exported shapes.");
    }
    for (size_t i = 0; i < items.size(); ++i) values_[result.values[i]] = items[i];
  }

  // Replaces the node's arguments with its results.
  void call(const Node& node, Stack& stack) {
    switch (node.kind) {
      case Node::Kind::Operator:
        if (node.checks_rows && trains_on_one_row(stack)) return call_if_synchronised(node, stack);
        if (auto result =
                setting_->changes ? adapt(*setting_->changes, node.op(), stack) : std::nullopt)
          return stack.assign(1, *result);
        return node.op().callBoxed(stack);
      case Node::Kind::Arithmetic:
        stack[0] = node.function->call(stack);
        return;
      case Node::Kind::WriteState:
      case Node::Kind::WriteInput:
        return write(stack[0].toTensor(), stack[1].toTensor(), node.kind == Node::Kind::WriteInput);
      case Node::Kind::Cond:
        return run_branch(node.graphs[is_true(take_first(stack)) ? 0 : 1], stack);
      case Node::Kind::While:
        return loop(node.graphs[0], node.graphs[1], stack);
      case Node::Kind::GradMode: {
        const c10::IValue enabled = take_first(stack);
        const c10::AutoGradMode mode(enabled.isNone() ? at::GradMode::is_enabled()
                                                      : is_true(enabled));
        return run(node.graphs[0], stack);
      }
      case Node::Kind::Autocast:
        return run_autocast(node.graphs[0], stack);
      case Node::Kind::Recompute:
        return run_recomputed(node, stack);
      case Node::Kind::Scan:
        return scan(node, stack);
      case Node::Kind::Backward:
        return attach_backward(node, stack);
      case Node::Kind::Transform:
        return transforms_.call(stack);
    }
  }

  static bool trains_on_one_row(const Stack& stack) {
    const at::Tensor& input = stack[0].toTensor();
    return stack[5].toBool() && input.dim() > 1 && input.numel() > 0 &&
           input.numel() == input.size(1);
  }

  // The operator would make the running variance NaN. A synchronised one has other ranks' rows too,
  // and is finished by an interceptor that comes before this one.
  void call_if_synchronised(const Node& node, Stack& stack) const {
    struct Refuser : Interceptor {
      void intercept(OperatorCall& /*call*/) override { fail(message); }
      std::string message;
    } refuser;
    refuser.message =
        concat("In training, the BatchNorm in ", setting_->layers->describe(node.layer()),
               " needs more than one value for each channel, but has the input ",
               stack[0].toTensor().sizes(), ". Use drop_last, or call eval().");
    const InterceptScope scope(refuser);
    node.op().callBoxed(stack);
  }

  static c10::IValue take_first(Stack& stack) {
    c10::IValue first = std::move(stack[0]);
    stack.erase(stack.begin());
    return first;
  }

  static void write(const at::Tensor& target, const at::Tensor& value, bool with_gradient) {
    const c10::AutoGradMode mode(with_gradient && at::GradMode::is_enabled());
    if (!target.is_same(value)) target.copy_(value);
  }

  // As in Python, what only the other branch uses gets a gradient of zero. An optimizer would pass
  // over one that has none.
  void run_branch(const Graph& graph, Stack& stack) {
    at::Tensor zero;
    for (const size_t i : graph.unread) {
      if (!at::GradMode::is_enabled() || !stack[i].isTensor() ||
          !stack[i].toTensor().requires_grad())
        continue;
      const at::Tensor nothing = at::real(stack[i].toTensor().unsqueeze(0).narrow(0, 0, 0).sum());
      zero = zero.defined() ? zero + nothing : nothing;
    }
    run(graph, stack);
    for (c10::IValue& output : stack) {
      if (zero.defined() && output.isTensor() && output.toTensor().is_floating_point())
        output = output.toTensor() + zero.to(output.toTensor().options());
    }
  }

  void loop(const Graph& condition, const Graph& body, Stack& stack) {
    while (true) {
      Stack step = stack;
      run(condition, step);
      if (!is_true(step[0])) break;
      step = stack;
      run(body, step);
      std::ranges::move(step, stack.begin());
    }
    stack.resize(body.outputs.size());
  }

  void scan(const Node& node, Stack& stack) {
    const size_t carried = node.count(0);
    Stack inputs(stack.begin() + 2, stack.end());
    const int64_t steps = inputs[carried].toTensor().size(0);
    if (steps == 0)
      fail("In the exported program, the scan or map in ", setting_->layers->describe(node.layer()),
           " has nothing to step through. Give it at least one item.");
    // One backward node for all steps, where select() would make a whole gradient for each.
    std::vector<std::vector<at::Tensor>> items;
    items.reserve(node.count(1));
    for (size_t i = 0; i < node.count(1); ++i)
      items.push_back(inputs[carried + i].toTensor().unbind());
    std::vector<std::vector<at::Tensor>> made(node.results.size() - carried);
    for (int64_t t = 0; t < steps; ++t) {
      for (size_t i = 0; i < items.size(); ++i) inputs[carried + i] = items[i].at(t);
      stack = inputs;
      run(node.graphs[0], stack);
      std::copy_n(stack.begin(), carried, inputs.begin());
      for (size_t i = 0; i < made.size(); ++i) made[i].push_back(stack[carried + i].toTensor());
    }
    for (size_t i = 0; i < made.size(); ++i) stack[carried + i] = at::stack(made[i]);
  }

  static std::vector<at::Tensor> tensors_in(std::span<const c10::IValue> values) {
    std::vector<at::Tensor> tensors;
    tensors.reserve(values.size());
    for (const c10::IValue& value : values) tensors.push_back(value.toTensor());
    return tensors;
  }

  void attach_backward(const Node& node, Stack& stack) const {
    const auto given = std::span(stack).subspan(3);
    const auto results = tensors_in(given.first(node.count(0)));
    const auto inputs = tensors_in(given.subspan(results.size(), node.count(1)));
    const auto run_graph = [setting = setting_, graph = node.graphs.data()](Stack values) {
      Frame(setting).run(*graph, values);
      return values;
    };
    const auto attached =
        node.graphs.empty()
            ? with_refused_backward(results, inputs, stack[2].toStringRef())
            : with_backward(results, inputs, given.subspan(results.size() + inputs.size()),
                            run_graph);
    stack.assign(attached.begin(), attached.end());
  }

  void run_autocast(const Graph& graph, Stack& stack) {
    const c10::DeviceType device = take_first(stack).toDevice().type();
    const c10::IValue dtype = take_first(stack);
    const bool enabled = is_true(take_first(stack));
    take_first(stack);
    if (!at::autocast::is_autocast_available(device)) return run(graph, stack);
    AutocastState inside{{{device, enabled, at::autocast::get_autocast_dtype(device)}}};
    const AutocastState before{
        {{device, at::autocast::is_autocast_enabled(device), inside.settings[0].dtype}},
        at::autocast::is_autocast_cache_enabled()};
    if (!dtype.isNone()) inside.settings[0].dtype = dtype.toScalarType();
    const AtExit restore([&] { before.apply_to_this_thread(); });
    inside.apply_to_this_thread();
    run(graph, stack);
  }

  // A buffer may change before backward, so only the activations are saved as inputs.
  void run_recomputed(const Node& node, Stack& stack) const {
    const auto activations = tensors_in(std::span(stack).subspan(node.kept));
    stack.resize(node.kept);
    stack = recompute(
        [setting = setting_, graph = &node.graphs[0],
         kept = stack](const std::vector<at::Tensor>& tensors) {
          Stack inputs = kept;
          inputs.insert(inputs.end(), tensors.begin(), tensors.end());
          Frame(setting).run(*graph, inputs);
          return inputs;
        },
        activations);
  }

  std::shared_ptr<const CallSetting> setting_;
  std::vector<c10::IValue> values_;
  Transforms transforms_;
};

}  // namespace

std::vector<c10::IValue> interpret(const std::shared_ptr<const CallSetting>& setting,
                                   std::vector<c10::IValue> inputs) {
  Frame(setting).run(*setting->graph, inputs);
  return inputs;
}

}  // namespace torchrig::detail
