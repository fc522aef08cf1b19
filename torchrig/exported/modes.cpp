#include "torchrig/exported/modes.h"

#include <set>

#include "torchrig/core/text.h"
#include "torchrig/graph/operators.h"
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

// One search of a program for what depends on the mode.
class ModeFinder {
 public:
  ModeFinder(Graph& graph, const Values& values, const std::vector<bool>& counters, Layers& layers)
      : values_(values),
        counters_(counters),
        layers_(layers),
        reads_(count_reads(graph, values.size())) {
    search(graph);
  }

  std::vector<FixedMode> finish() {
    const bool is_training = !training_.empty() || evaluating_.empty();
    for (size_t i = 0; i < layers_.size(); ++i)
      layers_[i].is_training = is_training && (!evaluating_.contains(i) || training_.contains(i));
    std::vector<FixedMode> fixed;
    for (const uint32_t layer : evaluating_) {
      if (training_.contains(layer)) continue;
      fixed.push_back(
          {layer, true,
           "In the exported program, " + layers_.describe(layer) +
               " was in eval mode, so train() does not turn its dropout or BatchNorm on. To train "
               "with them, export after model.train(). To go without, call eval()."});
    }
    for (const auto& [layer, what] : unswitched_) {
      fixed.push_back(
          {layer, false,
           concat("In the exported program, ", layers_.describe(layer), ' ', what,
                  " in eval mode too, as it did at export. If Python's does not, export a second "
                  "program after model.eval(), and load the weights into that.")});
    }
    return fixed;
  }

 private:
  void search(Graph& graph) {
    find_stochastic_depth(graph.nodes);
    for (Node& node : graph.nodes) {
      for (Graph& inner : node.graphs) search_inside(node, inner);
      visit(node);
    }
  }

  // A count of batches stays one on its way into a region, and out of it.
  void search_inside(const Node& node, Graph& inner) {
    const auto is_counter = [&](const Operand& operand) {
      return operand.reads_value() && counters_[operand.value];
    };
    const auto given = std::span(node.operands).last(inner.inputs.size());
    for (size_t i = 0; i < given.size(); ++i) counters_[inner.inputs[i]] = is_counter(given[i]);
    search(inner);
    for (size_t i = 0; i < std::min(node.results.size(), inner.outputs.size()); ++i) {
      for (const ValueId result : node.results[i].values)
        counters_[result] = is_counter(inner.outputs[i]);
    }
  }

  void visit(Node& node) {
    if (node.kind != Node::Kind::Operator || node.in_eval) return;
    const std::string& name = node.op().schema().name();
    Operand* argument = mode_argument(node);
    if (node.is_of_instance_norm && name.find("batch_norm") != std::string::npos) {
      if (is_set(argument) && node.argument("running_mean") != nullptr)
        unswitched_.emplace(node.layer(), "uses each input's own statistics");
    } else if (argument != nullptr && !is_set(argument)) {
      evaluating_.insert(node.layer());
    } else if (argument != nullptr) {
      training_.insert(node.layer());
      if (name.starts_with("aten::") && name.find("dropout") != std::string::npos &&
          has_one_used_result(node)) {
        node.in_eval = node.operands[0];
      } else {
        *argument = {
            .kind = Operand::Kind::ByMode,
            .items = {*argument,
                      Operand::of(argument->constant.isBool() ? c10::IValue(false) : 0.0)}};
      }
    } else if ((name == "aten::add_" || name == "aten::add") && node.operands[0].reads_value() &&
               counters_[node.operands[0].value]) {
      for (const ValueId result : results_of(node)) counters_[result] = true;
      node.in_eval = node.operands[0];
    } else if (has_random_tag(node) && node.argument("dropout_p") == nullptr &&
               node.argument("train") == nullptr) {
      unswitched_.emplace(node.layer(), "draws random numbers (" + name + ')');
    }
  }

  bool has_one_used_result(const Node& node) const {
    const std::vector<ValueId> results = results_of(node);
    return !results.empty() && std::all_of(results.begin() + 1, results.end(),
                                           [&](ValueId extra) { return reads_[extra] == 0; });
  }

  // timm, torchvision and transformers write this layer with plain operators. In eval mode it
  // returns its input.
  void find_stochastic_depth(std::vector<Node>& nodes) {
    for (auto first = nodes.begin(); first != nodes.end();) {
      const auto end = std::find_if(
          first, nodes.end(), [&](const Node& node) { return node.layer() != first->layer(); });
      const std::string& name = layers_[first->layer()].class_name;
      if ((name.ends_with("DropPath") || name.ends_with("StochasticDepth")) &&
          std::any_of(first, end, has_random_tag))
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
    training_.insert(nodes[0].layer());
  }

  const Values& values_;
  std::vector<bool> counters_;
  Layers& layers_;
  std::vector<uint32_t> reads_;
  // The layers that show the mode that they were exported in.
  std::set<uint32_t> training_;
  std::set<uint32_t> evaluating_;
  std::map<uint32_t, std::string> unswitched_;
};

}  // namespace

std::vector<FixedMode> follow_modes(Graph& graph, const Values& values,
                                    const std::vector<bool>& counters, Layers& layers) {
  return ModeFinder(graph, values, counters, layers).finish();
}

}  // namespace torchrig::detail
