#include "torchrig/exported/program.h"

#include "torchrig/core/intercept.h"
#include "torchrig/cpu/products.h"
#include "torchrig/cpu/tuning.h"
#include "torchrig/exported/payloads.h"
#include "torchrig/exported/quantized_file.h"
#include "torchrig/graph/effects.h"
#include "torchrig/graph/graph_text.h"
#include "torchrig/graph/passes.h"
#include "torchrig/graph/regions.h"
#include "torchrig/graph/rows.h"
#include "torchrig/inference/compilation.h"
#include "torchrig/inference/quantization.h"
#include "torchrig/inference/simplification.h"

namespace torchrig::detail {
namespace {

bool is_plain_and_needs_no_gradient(const c10::IValue& input) {
  if (!input.isTensor()) return true;
  const at::Tensor& tensor = input.toTensor();
  return is_plain(tensor, tensor.scalar_type()) &&
         !(tensor.requires_grad() && at::GradMode::is_enabled()) && !tensor._fw_grad(0).defined();
}

}  // namespace

Program::Program(Draft draft, const std::vector<std::optional<size_t>>& weights,
                 std::shared_ptr<const Layers> layers,
                 const std::vector<std::string>& disabled_passes)
    : interface_(draft.interface),
      layers_(std::move(layers)),
      compilations_(new Compilations{disabled_passes}) {
  const bool is_quantized = read_quantized_weights(draft);
  Graph& graph = draft.graph;
  Values& values = draft.values;
  std::vector<ValueId> constants;
  std::vector<const Pt2Archive::Payload*> payloads;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (const auto& place = weights[i]) {
      weights_.push_back(*place);
    } else {
      constants.push_back(graph.inputs[i]);
      payloads.push_back(&draft.payloads[i]);
    }
  }
  const auto runs = [&](const char* pass) {
    return std::ranges::count(disabled_passes, pass) == 0;
  };
  if (runs("remove_identities")) remove_identities(graph, values);
  if (runs("relax_views")) relax_views(graph, values);
  if (runs("eliminate_dead_code")) eliminate_dead_code(graph);
  Graph folded = split_off_constants(graph, constants, values, runs("fold_constants"));
  mark_last_uses(folded);
  constants_ = std::make_shared<FoldedConstants>(
      std::move(folded), read_payloads(payloads, true, draft.archive), values.size(), layers_);
  plain_ = analysed_ = std::make_shared<Graph>(std::move(graph));
  if (is_quantized) {
    const auto reordered = std::make_shared<Graph>(*analysed_);
    look_up_before_dequantizing(*reordered, values);
    plain_ = reordered;
  }
  values_ = std::make_shared<Values>(std::move(values));
  find_strided_inputs();
  for_training_.reset(new ForTraining{std::vector<bool>(layers_->size())});
  graph_ = finished(*plain_, for_training_->recomputed);
}

void Program::find_strided_inputs() {
  const std::vector<bool> written = written_inputs(*plain_, *values_);
  const bool matters = depends_on_strides(*plain_, *values_);
  for (size_t i = 0; i < signature().inputs().size(); ++i) {
    const ValueInfo& example = (*values_)[plain_->inputs[weights_.size() + i]];
    const bool is_written = written[weights_.size() + i];
    if (!example.strides.empty() && (matters || is_written))
      strided_inputs_.push_back({i, InputLayout(example), is_written});
  }
}

std::vector<size_t> Program::weight_order() const {
  std::vector<size_t> order;
  for (const size_t i : order_of_use(*plain_)) {
    if (i < weights_.size()) order.push_back(weights_[i]);
  }
  return order;
}

Graph Program::in_modes(const std::vector<bool>& is_training) const {
  Graph graph = *analysed_;
  fix_modes(graph, is_training);
  eliminate_dead_code(graph);
  return graph;
}

std::vector<size_t> Program::written_in(const Graph& graph) const {
  const std::vector<bool> is_written = written_inputs(graph, *values_);
  std::vector<size_t> places;
  for (size_t i = 0; i < weights_.size(); ++i) {
    if (is_written[i]) places.push_back(weights_[i]);
  }
  return places;
}

std::vector<size_t> Program::written(const std::vector<bool>& is_training) const {
  return written_in(in_modes(is_training));
}

std::vector<ValueId> Program::batch_of(const Graph& graph) const {
  std::vector<ValueId> batch;
  for (size_t i = 0; i < signature().inputs().size(); ++i) {
    if (!signature().inputs()[i].fixed) batch.push_back(graph.inputs[weights_.size() + i]);
  }
  return batch;
}

ProgramFacts Program::facts(const std::vector<bool>& is_training) const {
  Graph graph = in_modes(is_training);
  ProgramFacts facts{written_in(graph), {}};
  facts.why_rows_may_mix = facts.written.empty()
                               ? why_rows_may_mix(graph, *values_, batch_of(graph), *layers_)
                               : "it writes to its own state";
  if (TokenPlan(graph, *values_).saves_most) {
    make_out_of_place(graph, *values_);
    facts.skips_padding = !TokenPlan(graph, *values_).uses.empty();
  }
  return facts;
}

std::vector<WeightUse> Program::weight_uses(const std::vector<bool>& is_training) const {
  const Graph graph = in_modes(is_training);
  return detail::weight_uses(graph, *values_, weights_.size(),
                             written_in(graph).empty() ? batch_of(graph) : std::vector<ValueId>(),
                             *layers_);
}

std::string Program::text() const {
  return print_graph(*graph_, *values_, *layers_);
}

std::string Program::compiled_text(const std::vector<bool>& is_training) const {
  return print_graph(compiled(is_training)->graph(), *values_, *layers_);
}

std::vector<std::optional<int64_t>> Program::depth_dimensions() const {
  return detail::depth_dimensions(*analysed_, *values_);
}

std::shared_ptr<const CompiledProgram> Program::compiled(
    const std::vector<bool>& is_training) const {
  constexpr size_t kMostKept = 4;
  auto& [disabled_passes, mutex, all] = *compilations_;
  const std::scoped_lock lock(mutex);
  for (const auto& each : all) {
    if (each->modes() == is_training) return each;
  }
  const NoInterception hidden;
  if (all.size() == kMostKept) all.erase(all.begin());
  return all.emplace_back(
      std::make_shared<CompiledProgram>(*plain_, *values_, layers_, is_training, disabled_passes));
}

bool Program::runs_any(const std::vector<bool>& layers) const {
  return std::ranges::any_of(graphs_in(*plain_), [&](const Graph* graph) {
    return std::ranges::any_of(graph->nodes, [&](const Node& node) {
      return std::ranges::any_of(node.layers, [&](uint32_t layer) { return layers[layer]; });
    });
  });
}

std::shared_ptr<const Graph> Program::finished(Graph graph,
                                               const std::vector<bool>& recomputed) const {
  add_recomputation(graph, recomputed, *values_);
  mark_last_uses(graph);
  verify(graph, *values_);
  return std::make_shared<Graph>(std::move(graph));
}

Program Program::recomputing(const std::vector<bool>& layers) const {
  Program program = *this;
  program.graph_ = finished(*plain_, layers);
  program.for_training_.reset(new ForTraining{layers});
  return program;
}

const std::shared_ptr<const Graph>& Program::graph_for_training() const {
  std::call_once(for_training_->once, [&] {
    const NoInterception hidden;
    // Fused first, so that recomputing changes no bit.
    Graph graph = *plain_;
    compile_for_training(graph, *values_, compilations_->disabled_passes);
    for_training_->graph = finished(std::move(graph), for_training_->recomputed);
  });
  return for_training_->graph;
}

void Program::arrange(std::vector<c10::IValue>& inputs) const {
  for (const auto& [place, layout, is_written] : strided_inputs_) {
    if (!inputs[place].isTensor()) continue;
    const at::Tensor tensor = inputs[place].toTensor();
    // Signature::check() refuses these.
    if (!tensor.defined() || tensor.dim() != std::ssize(signature().inputs()[place].shape))
      continue;
    if (layout.is_dense_in_its_order(tensor) || layout.has_its_strides(tensor)) continue;
    if (is_written) {
      fail(
          "The input ", quote(signature().inputs()[place].name), " has the strides ",
          tensor.strides(),
          ", which its example had not, and the program writes to it. Python might write to a "
          "copy. Give it the example's layout, as contiguous() may, or export with such an input.");
    }
    inputs[place] = layout.arranged(tensor);
  }
}

std::vector<c10::IValue> Program::run(std::vector<c10::IValue> inputs, c10::Device device,
                                      std::vector<bool> is_training, bool may_compile,
                                      std::shared_ptr<const Changes> changes) const {
  const bool may_fuse = may_compile && device.is_cpu() && may_use_fused_operators();
  const bool compiles = may_fuse && !(changes && changes->needs_gradient()) &&
                        std::ranges::all_of(inputs, is_plain_and_needs_no_gradient);
  const std::vector<c10::IValue>& constants = constants_->on(device);
  inputs.insert(inputs.end(), constants.begin(), constants.end());
  if (compiles) return compiled(is_training)->run(std::move(inputs), std::move(changes));
  const auto& graph = may_fuse && has_fast_kernels() ? graph_for_training() : graph_;
  return interpret(
      std::make_shared<CallSetting>(CallSetting{graph, layers_, values_->size(), device,
                                                std::move(is_training), std::move(changes)}),
      std::move(inputs));
}

}  // namespace torchrig::detail
