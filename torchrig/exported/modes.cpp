#include "torchrig/exported/modes.h"

#include <set>

#include "torchrig/core/text.h"
#include "torchrig/graph/aliases.h"
#include "torchrig/graph/operators.h"
#include "torchrig/graph/passes.h"
#include "torchrig/graph/regions.h"

namespace torchrig::detail {
namespace {

bool is_set(const Operand* operand) {
  return operand != nullptr &&
         (operand->reads_value() || (operand->constant.isScalar() && is_true(operand->constant)));
}

bool has_random_tag(const Node& node) {
  return traits_of(node).is_random;
}

bool is_stochastic_depth(const std::string& class_name) {
  return class_name.ends_with("DropPath") || class_name.ends_with("StochasticDepth");
}

// The argument that eval mode sets to zero or false, unless it would make no difference.
Operand* mode_argument(Node& node) {
  if (Operand* rate = node.argument("dropout_p")) return is_set(rate) ? rate : nullptr;
  if (const Operand* mean = node.argument("running_mean"); mean != nullptr && mean->is_none())
    return nullptr;
  for (const char* name : {"p", "dropout"}) {
    if (const Operand* rate = node.argument(name); rate != nullptr && !is_set(rate)) return nullptr;
  }
  for (const char* name : {"train", "training", "use_input_stats"}) {
    if (Operand* flag = node.argument(name); flag != nullptr && flag->constant.isBool())
      return flag;
  }
  return nullptr;
}

// Switches the nodes of a program by their layers' modes, and notes what it finds.
class ModeSwitcher {
 public:
  // `follows` says whether a node whose flag is set gets a switch.
  ModeSwitcher(Draft& draft, const Layers& layers, std::function<bool(const Node&)> follows)
      : values_(draft.values),
        counters_(values_.size()),
        layers_(layers),
        follows_(std::move(follows)),
        reads_(count_reads(draft.graph, values_.size())) {
    for (size_t i = 0; i < draft.payloads.size(); ++i)
      counters_[draft.graph.inputs[i]] = key_of(draft.payloads[i]) == "num_batches_tracked";
    search(draft.graph);
  }

  // The layers with a switch, and those with a flag that was off.
  std::set<uint32_t> switched;
  std::set<uint32_t> evaluating;
  // Nodes that act as in training, and got no switch.
  std::vector<const Node*> unswitched;

 private:
  void search(Graph& graph) {
    bypass_plain_dropout(graph.nodes);
    for (Node& node : graph.nodes) {
      for (Graph& inner : node.graphs) {
        if (node.kind != Node::Kind::Backward) search_inside(node, inner);
      }
      visit(node);
    }
  }

  // A count of batches stays one on its way into a region, and out of it.
  void search_inside(const Node& node, Graph& inner) {
    const auto given = std::span(node.operands).last(inner.inputs.size());
    for (size_t i = 0; i < given.size(); ++i) counters_[inner.inputs[i]] = is_counter(given[i]);
    search(inner);
    for (size_t i = 0; i < std::min(node.results.size(), inner.outputs.size()); ++i) {
      for (const ValueId result : node.results[i].values)
        counters_[result] = is_counter(inner.outputs[i]);
    }
  }

  bool is_counter(const Operand& operand) const {
    return operand.reads_value() && counters_[operand.value];
  }

  void visit(Node& node) {
    if (node.kind != Node::Kind::Operator || node.in_eval) return;
    const std::string_view name = traits_of(node).name;
    Operand* argument = mode_argument(node);
    if (node.origin.is_of_instance_norm && name.find("batch_norm") != std::string::npos) {
      if (is_set(argument) && node.argument("running_mean") != nullptr) unswitched.push_back(&node);
    } else if (argument != nullptr && !is_set(argument)) {
      evaluating.insert(node.layer());
    } else if (argument != nullptr && follows_(node)) {
      switched.insert(node.layer());
      if (name.find("dropout") != std::string::npos && has_one_used_result(node)) {
        node.in_eval = node.operands[0];
      } else {
        const Operand off = Operand::of(argument->constant.isBool() ? c10::IValue(false) : 0.0);
        *argument = {.kind = Operand::Kind::ByMode, .items = {*argument, off}};
      }
    } else if (name == "add" && is_counter(node.operands[0]) && follows_(node)) {
      for (const ValueId result : results_of(node)) counters_[result] = true;
      node.in_eval = node.operands[0];
    } else if (argument != nullptr ||
               (has_random_tag(node) && node.argument("dropout_p") == nullptr &&
                node.argument("train") == nullptr)) {
      unswitched.push_back(&node);
    }
  }

  bool has_one_used_result(const Node& node) const {
    const std::vector<ValueId> results = results_of(node);
    return !results.empty() && std::all_of(results.begin() + 1, results.end(),
                                           [&](ValueId extra) { return reads_[extra] == 0; });
  }

  // Stochastic depth is written with plain operators, and most kinds of dropout are decomposed into
  // them. In eval mode these layers return their input.
  void bypass_plain_dropout(std::vector<Node>& nodes) {
    for (auto first = nodes.begin(); first != nodes.end();) {
      const auto end = std::find_if(
          first, nodes.end(), [&](const Node& node) { return node.layer() != first->layer(); });
      const std::string& name = layers_[first->layer()].class_name;
      const auto draw = std::find_if(first, end, has_random_tag);
      if (draw != end && draw->argument("train") == nullptr && follows_(*draw) &&
          (is_stochastic_depth(name) ||
           (draw->origin.mode == Origin::Mode::Layer && name.find("Dropout") != std::string::npos)))
        bypass_in_eval({first, end});
      first = end;
    }
  }

  void bypass_in_eval(std::span<Node> nodes) {
    const auto is_number = [&](ValueId value) { return !values_[value].is_tensor; };
    RunBorder border(nodes, reads_);
    std::erase_if(border.inputs, is_number);
    std::erase_if(border.outputs, is_number);
    if (border.inputs.size() != 1 || border.outputs.size() != 1) return;
    for (Node& node : nodes) {
      if (const auto results = results_of(node); results.size() == 1 && !is_number(results[0]))
        node.in_eval = Operand::reading(border.inputs[0]);
    }
    switched.insert(nodes[0].layer());
  }

  const Values& values_;
  std::vector<bool> counters_;
  const Layers& layers_;
  std::function<bool(const Node&)> follows_;
  std::vector<uint32_t> reads_;
};

// The mode that a program was exported in, as far as it shows. With both, it was in training.
enum class ShownMode : uint8_t { None, Eval, Training };

ShownMode mode_shown_by(Node& node, const Layers& layers) {
  const bool is_of_layer = node.origin.mode == Origin::Mode::Layer;
  const Operand* flag = mode_argument(node);
  // Even at a rate of zero.
  if (flag == nullptr) flag = node.argument("train");
  if (flag == nullptr) {
    const bool drops = is_stochastic_depth(layers[node.layer()].class_name) ||
                       (is_of_layer && node.origin.is_of_dropout);
    return drops && has_random_tag(node) ? ShownMode::Training : ShownMode::None;
  }
  if (!is_of_layer || node.origin.is_of_instance_norm != node.calls("aten::instance_norm"))
    return ShownMode::None;
  return is_set(flag) ? ShownMode::Training : ShownMode::Eval;
}

// The values that are written to out of autograd's sight, as an update of a codebook is.
void add_hidden_writes(const Graph& graph, bool is_hidden, std::vector<ValueId>& written) {
  for (const Node& node : graph.nodes) {
    // A model that is in no_grad as a whole hides nothing.
    const bool hides =
        node.kind == Node::Kind::GradMode && node.operands[0].is_zero() &&
        std::ranges::any_of(graph.nodes, [](const Node& other) {
          return other.kind == Node::Kind::Operator && !traits_of(other).name.starts_with("sym_");
        });
    for (const Graph& inner : node.graphs) add_hidden_writes(inner, is_hidden || hides, written);
    if (is_hidden || node.origin.uses_data)
      std::ranges::copy(written_by(node), std::back_inserter(written));
  }
}

// The payloads of the state dict that the program would go on learning in eval mode.
std::vector<size_t> learned_in_eval(const Draft& draft, size_t layer_count, ShownMode shown) {
  Graph graph = draft.graph;
  fix_modes(graph, std::vector<bool>(layer_count));
  // An Embedding with max_norm does this in both modes.
  for (Graph* each : graphs_in(graph)) {
    for (Node& node : each->nodes) {
      if (node.calls("aten::embedding_renorm_")) node.operands[0] = {};
    }
  }
  const Aliases aliases(graph, draft.values);
  std::vector<ValueId> hidden_writes;
  add_hidden_writes(graph, false, hidden_writes);
  const std::vector<bool> is_hidden = aliases.aliases_of(hidden_writes);
  std::vector<size_t> learned;
  for (size_t i = 0; i < draft.payloads.size(); ++i) {
    const bool is_spectral_norm = has_word("_u weight_u", key_of(draft.payloads[i]));
    if (draft.payloads[i].is_state && aliases.may_be_written(graph.inputs[i]) &&
        (is_spectral_norm || shown == ShownMode::Training ||
         (shown == ShownMode::None && is_hidden[graph.inputs[i]])))
      learned.push_back(i);
  }
  return learned;
}

ModeLimit goes_on_in_eval(uint32_t layer, const std::string& what, bool is_refused,
                          const Layers& layers) {
  return {
      layer, false, is_refused,
      concat("In the exported program, ", layers.describe(layer), ' ', what,
             ", and eval mode cannot stop that. Export it with torchrig.export(), which records "
             "both modes, or after model.eval(). If Python's does so in eval mode too, set "
             "ExportedOptions::same_in_eval.")};
}

std::optional<ModeLimit> limit_from(const Node& node, ShownMode shown, const Layers& layers) {
  if (node.origin.is_of_instance_norm)
    return goes_on_in_eval(node.layer(), "uses each input's own statistics", true, layers);
  if (shown == ShownMode::Eval || node.origin.mode == Origin::Mode::Literal) return std::nullopt;
  if (node.argument("running_mean") != nullptr)
    return goes_on_in_eval(node.layer(), "uses the batch's statistics", true, layers);
  // A policy that samples shows no more than noise for training does.
  const bool is_dropout = node.origin.is_of_dropout || node.argument("dropout_p") != nullptr ||
                          node.argument("train") != nullptr;
  return goes_on_in_eval(node.layer(), "draws random numbers (" + node.op().schema().name() + ')',
                         is_dropout || shown == ShownMode::Training, layers);
}

}  // namespace

void follow_modes(Draft& draft, const std::vector<bool>& chosen, const Layers& layers) {
  const ModeSwitcher switcher(draft, layers,
                              [&](const Node& node) { return chosen[node.layer()]; });
}

std::vector<ModeLimit> infer_modes(Draft& draft, Layers& layers, bool same_in_eval) {
  ShownMode shown = ShownMode::None;
  for (Graph* graph : graphs_in(draft.graph)) {
    for (Node& node : graph->nodes) shown = std::max(shown, mode_shown_by(node, layers));
  }
  const ModeSwitcher found(draft, layers, [&](const Node& node) {
    return shown == ShownMode::Training && node.origin.mode != Origin::Mode::Literal &&
           node.origin.mode != Origin::Mode::Default;
  });
  const bool is_training =
      shown == ShownMode::Training || (shown == ShownMode::None && found.evaluating.empty());
  for (size_t i = 0; i < layers.size(); ++i)
    layers[i].is_training =
        is_training && (!found.evaluating.contains(i) || found.switched.contains(i));
  std::vector<ModeLimit> limits;
  for (const uint32_t layer : found.evaluating) {
    if (found.switched.contains(layer)) continue;
    limits.push_back(
        {layer, true, false,
         "In the exported program, " + layers.describe(layer) +
             " was in eval mode, so train() does not turn its dropout or BatchNorm on. "
             "To train with them, export with torchrig.export(), or after "
             "model.train(). To go without, call eval()."});
  }
  if (same_in_eval) return limits;
  for (const Node* node : found.unswitched) {
    if (auto limit = limit_from(*node, shown, layers)) limits.push_back(std::move(*limit));
  }
  for (const size_t i : learned_in_eval(draft, layers.size(), shown)) {
    limits.push_back(goes_on_in_eval(
        draft.owners[i], "updates " + quote(draft.payloads[i].stored.name), true, layers));
  }
  return limits;
}

}  // namespace torchrig::detail
