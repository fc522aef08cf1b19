#include <map>

#include "torchrig/core/warnings.h"
#include "torchrig/exported/modes.h"

namespace torchrig::detail {
namespace {

struct BatchNormForm {
  /// For one without an argument that says so.
  bool training = false;
  /// Whether its last two results are the new running statistics, which it does not write.
  bool is_functional = false;
};

const BatchNormForm* batch_norm_form(const Node& node) {
  static const std::map<std::string, BatchNormForm> forms{
      {"aten::native_batch_norm", {}},
      {"aten::_native_batch_norm_legit", {}},
      {"aten::_native_batch_norm_legit_no_training", {}},
      {"aten::_native_batch_norm_legit_functional", {.is_functional = true}},
      {"aten::_batch_norm_with_update", {.training = true}},
      {"aten::_batch_norm_with_update_functional", {.training = true, .is_functional = true}},
      {"aten::_batch_norm_no_update", {}},
      {"aten::_batch_norm_impl_index", {}},
      {"aten::cudnn_batch_norm", {}},
      {"aten::miopen_batch_norm", {}}};
  if (node.kind != Node::Kind::Operator || node.origin.is_of_instance_norm ||
      node.argument("out") != nullptr)
    return nullptr;
  const auto found = forms.find(node.op().schema().name());
  return found != forms.end() ? &found->second : nullptr;
}

Node plain_batch_norm(const Node& node, const BatchNormForm& form) {
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("aten::batch_norm", "");
  static const std::map<std::string, std::string> renamed{
      {"exponential_average_factor", "momentum"}, {"epsilon", "eps"}};
  Node plain = operator_node(op);
  *plain.argument("training") = Operand::of(form.training);
  *plain.argument("cudnn_enabled") = Operand::of(true);
  for (size_t i = 0; i < node.operands.size(); ++i) {
    const std::string& name = node.op().schema().arguments()[i].name();
    if (Operand* same = plain.argument(renamed.contains(name) ? renamed.at(name) : name))
      *same = node.operands[i];
  }
  plain.results = {node.results[0]};
  plain.layers = node.layers;
  plain.origin = node.origin;
  plain.checkpoint = node.checkpoint;
  plain.checks_rows = true;
  return plain;
}

}  // namespace

void unify_batch_norms(Graph& graph, size_t value_count, const Layers& layers) {
  const std::vector<uint32_t> reads = count_reads(graph, value_count);
  Renaming renaming;
  for (Graph* each : graphs_in(graph)) {
    for (Node& node : each->nodes) {
      renaming.apply(node);
      const BatchNormForm* form = batch_norm_form(node);
      node.checks_rows = node.calls("aten::batch_norm");
      if (form == nullptr) continue;
      const auto statistics = node.results.end() - (form->is_functional ? 2 : 0);
      if (std::any_of(node.results.begin() + 1, statistics, [&](const Result& extra) {
            return !extra.values.empty() && reads[extra.values[0]] > 0;
          })) {
        rank_zero_warn_once(
            "The exported program uses the batch's own statistics from a BatchNorm in " +
            layers.describe(node.layer()) +
            ", so that one is never synchronised. Call torch.nn.functional.batch_norm there.");
        continue;
      }
      // The new statistics are now in the old tensors.
      if (form->is_functional) {
        renaming.add(statistics[0], *node.argument("running_mean"));
        renaming.add(statistics[1], *node.argument("running_var"));
      }
      node = plain_batch_norm(node, *form);
    }
    renaming.apply(each->outputs);
  }
}

}  // namespace torchrig::detail
