#include "torchrig/exported/mode_comparison.h"

#include "torchrig/graph/graph_text.h"
#include "torchrig/graph/operators.h"
#include "torchrig/graph/passes.h"

namespace torchrig::detail {
namespace {

// What each layer does in eval mode, as text in which a tensor is named by the layer that makes it.
// So a change in one layer shows in that, and at most in the readers of its results.
class LayerTexts {
 public:
  LayerTexts(const Draft& draft, size_t layer_count)
      : texts(layer_count), values_(draft.values), names_(values_.size()) {
    Graph graph = draft.graph;
    fix_modes(graph, std::vector<bool>(layer_count));
    eliminate_dead_code(graph);
    const size_t payloads = draft.payloads.size();
    for (size_t i = 0; i < graph.inputs.size(); ++i)
      names_[graph.inputs[i]] = i < payloads ? draft.payloads[i].stored.name : concat(i - payloads);
    describe(graph, 0);
  }

  std::vector<std::string> texts;

 private:
  std::string text_of(const std::vector<Operand>& operands) const {
    std::string text;
    for (const Operand& operand : operands) {
      text += operand.reads_value() ? names_[operand.value]
                                    : constant_text(operand.constant) + text_of(operand.items);
      text += ',';
    }
    return '(' + text + ')';
  }

  void describe(const Graph& graph, uint32_t layer) {
    for (const Node& node : graph.nodes) describe(node);
    texts[layer] += text_of(graph.outputs);
  }

  void describe(const Node& node) {
    const std::vector<ValueId> results = results_of(node);
    const std::string_view name = traits_of(node).name;
    // The strides may differ by the mode, and with them the contiguous() that export keeps.
    const bool changes_no_value =
        name == "contiguous" ||
        (name.ends_with("dropout") && (node.operands[1].is_zero() || node.operands[2].is_zero()));
    if (changes_no_value && node.operands[0].reads_value() && !results.empty()) {
      names_[results[0]] = names_[node.operands[0].value];
      return;
    }
    // Sizes are read wherever export first needs them.
    if (results.size() == 1 && values_[results[0]].dtype == at::kLong &&
        !values_[results[0]].is_tensor) {
      names_[results[0]] = values_[results[0]].sizes[0].text();
      return;
    }
    const std::string call = name_of(node) + text_of(node.operands);
    const bool is_arithmetic = node.kind == Node::Kind::Arithmetic;
    if (name == "_assert_scalar") return;
    if (!is_arithmetic) texts[node.layer()] += call;
    const std::string maker = concat(node.layer(), ' ', name_of(node));
    for (const ValueId result : results)
      names_[result] =
          is_arithmetic ? concat(std::hash<std::string>()(call)) : concat(maker, counts_[maker]++);
    for (const Graph& inner : node.graphs) {
      if (node.kind == Node::Kind::Backward) continue;
      const auto given = std::span(node.operands).last(inner.inputs.size());
      for (size_t i = 0; i < given.size(); ++i) names_[inner.inputs[i]] = text_of({given[i]});
      describe(inner, node.layer());
    }
  }

  const Values& values_;
  std::vector<std::string> names_;
  std::unordered_map<std::string, size_t> counts_;
};

}  // namespace

std::vector<bool> layers_that_differ(const Draft& switched, const Draft& evaluating,
                                     const Layers& layers) {
  const LayerTexts a(switched, layers.size());
  const LayerTexts b(evaluating, layers.size());
  std::vector<bool> differs(layers.size());
  for (size_t i = layers.size(); i-- > 0;) {
    if (differs[i] || a.texts[i] != b.texts[i]) differs[i] = differs[layers[i].parent] = true;
  }
  return differs;
}

}  // namespace torchrig::detail
