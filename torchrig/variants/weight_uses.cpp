#include "torchrig/variants/weight_uses.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "torchrig/graph/effects.h"
#include "torchrig/graph/operators.h"
#include "torchrig/graph/row_rules.h"
#include "torchrig/graph/rows.h"
#include "torchrig/inference/quantization.h"
#include "torchrig/inference/simplification.h"

namespace torchrig::detail {
namespace {

// Follows the results of a linear layer, as the last dimension of each value that has them.
class LabelFlow {
 public:
  LabelFlow(const Graph& graph, const Values& values) : graph_(graph), values_(values) {}

  WeightUse from(const Node& layer) {
    WeightUse use;
    const std::vector<ValueId> results = results_of(layer);
    labelled_ = {results.begin(), results.end()};
    const auto has_labels = [&](ValueId value) { return labelled_.contains(value); };
    for (const Node& node : std::span(&layer + 1, graph_.nodes.data() + graph_.nodes.size())) {
      if (std::ranges::none_of(reads_of(node), has_labels)) continue;
      use.can_resize = follow(node, use);
      if (!use.can_resize) return use;
    }
    for (size_t i = 0; i < graph_.outputs.size(); ++i) {
      if (has_labels_in(graph_.outputs[i])) use.outputs.push_back(i);
    }
    return use;
  }

 private:
  bool has_labels_in(const Operand& operand) const {
    return operand.reads_value() && labelled_.contains(operand.value);
  }

  bool follow(const Node& node, WeightUse& use) {
    const OperatorTraits traits = traits_of(node);
    if (!written_by(node).empty() || node.kind != Node::Kind::Operator) return false;
    const bool is_alone = has_labels_in(node.operands[0]) &&
                          std::ranges::count_if(reads_of(node), [&](ValueId value) {
                            return labelled_.contains(value);
                          }) == 1;
    const int64_t rank = is_alone ? std::ssize(values_[node.operands[0].value].sizes) : 0;
    const std::vector<int64_t> dims =
        is_alone ? dimensions_in(node, "dim", rank) : std::vector<int64_t>();
    const bool is_across = !dims.empty() && std::ranges::count(dims, rank - 1) == 0;
    bool keeps_labels = true;
    if (traits.dims == OperatorTraits::Dims::Pointwise) {
      if (has_word("expand expand_as repeat", traits.name) || !others_broadcast(node)) return false;
    } else if (traits.name == "index" && is_alone) {
      if (!only_indexes_across(node, rank)) return false;
    } else if (has_word("softmax _softmax log_softmax _log_softmax", traits.name) && is_alone) {
      use.can_pad = use.can_pad && is_across;
    } else if (traits.name == "argmax" && dims == std::vector{rank - 1}) {
      use.can_pad = keeps_labels = false;
    } else if (traits.name == "sym_size" && is_across) {
      keeps_labels = false;
    } else if (!has_word("amax amin mean select slice sum", traits.name) || !is_across) {
      return false;
    }
    for (const ValueId result : keeps_labels ? results_of(node) : std::vector<ValueId>())
      labelled_.insert(result);
    return true;
  }

  bool others_broadcast(const Node& node) const {
    return std::ranges::all_of(reads_of(node), [&](ValueId value) {
      const ValueInfo& info = values_[value];
      return labelled_.contains(value) || !info.is_tensor ||
             (info.is_typed() && (info.sizes.empty() || info.sizes.back() == 1));
    });
  }

  bool only_indexes_across(const Node& node, int64_t rank) const {
    const std::vector<Operand>& indices = node.operands[1].items;
    return std::ssize(indices) < rank && std::ranges::all_of(
                                             indices,
                                             [&](const Operand& index) {
                                               return !index.reads_value() ||
                                                      values_[index.value].dtype == at::kLong ||
                                                      values_[index.value].dtype == at::kInt;
                                             });
  }

  const Graph& graph_;
  const Values& values_;
  std::unordered_set<ValueId> labelled_;
};

// A value that is a weight, maybe transposed or converted.
struct WeightForm {
  size_t weight;
  bool is_transposed;
};

// What one operand of a node is to it. `layer` is null unless the operand may be a head's.
WeightUse use_in(const Node& node, const Operand& operand, bool is_transposed,
                 const std::vector<bool>& by_rows, const Node*& layer) {
  const auto is_by_rows = [&](const Operand& input) {
    return input.reads_value() && by_rows[input.value];
  };
  WeightUse use{.is_read = true, .is_by_row = false, .can_resize = false};
  const std::optional<LinearOperands> linear = linear_operands(node);
  if (linear && (&operand == linear->weight || &operand == linear->bias)) {
    use.is_by_row = is_by_rows(*linear->input);
    use.can_resize = &operand == linear->bias || is_transposed == linear->is_transposed;
    if (use.can_resize) layer = &node;
  } else if (node.calls("aten::embedding") && &operand == node.operands.data()) {
    use.is_looked_up = true;
    use.is_by_row = is_by_rows(node.operands[1]);
    use.can_resize = !is_transposed;
  } else if (node.calls("aten::layer_norm") || node.calls("aten::rms_norm")) {
    use.is_by_row = is_by_rows(node.operands[0]);
  }
  return use;
}

}  // namespace

void WeightUse::add(const WeightUse& other) {
  is_read = is_read || other.is_read;
  is_looked_up = is_looked_up || other.is_looked_up;
  is_written = is_written || other.is_written;
  is_by_row = is_by_row && other.is_by_row;
  can_resize = can_resize && other.can_resize;
  can_pad = can_pad && other.can_pad;
  outputs.insert(outputs.end(), other.outputs.begin(), other.outputs.end());
}

std::vector<WeightUse> weight_uses(Graph graph, const Values& values, size_t weights,
                                   std::span<const ValueId> batch, const Layers& layers) {
  remove_training(graph, values);
  const std::vector<bool> by_rows = values_by_rows(graph, values, batch, layers);
  const std::vector<bool> written = written_inputs(graph, values);
  std::vector<WeightUse> uses(weights);
  std::unordered_map<ValueId, WeightForm> forms;
  for (size_t i = 0; i < weights; ++i) {
    forms.emplace(graph.inputs[i], WeightForm{i, false});
    uses[i].is_written = written[i];
  }
  const auto add_unknown_uses = [&](const std::vector<ValueId>& reads) {
    for (const ValueId value : reads) {
      if (const auto found = forms.find(value); found != forms.end())
        uses[found->second.weight].add({.is_read = true, .is_by_row = false, .can_resize = false});
    }
  };
  LabelFlow flow(graph, values);
  for (const Node& node : graph.nodes) {
    for (const Operand& operand : node.operands) {
      const auto found = operand.reads_value() ? forms.find(operand.value) : forms.end();
      if (found == forms.end()) {
        add_unknown_uses(reads_of(operand));
        continue;
      }
      const auto [weight, is_transposed] = found->second;
      const bool converts = node.calls("aten::to") || node.calls("torchrig::dequantize_blocks");
      if (&operand == node.operands.data() && values[operand.value].sizes.size() == 2 &&
          (converts || is_transpose(node))) {
        for (const ValueId result : results_of(node))
          forms.emplace(result, WeightForm{weight, is_transposed == converts});
        continue;
      }
      const Node* layer = nullptr;
      uses[weight].add(use_in(node, operand, is_transposed, by_rows, layer));
      if (layer != nullptr) uses[weight].add(flow.from(*layer));
    }
  }
  add_unknown_uses(reads_of(graph.outputs));
  return uses;
}

}  // namespace torchrig::detail
