#include "torchrig/exported/inferences.h"

#include "torchrig/core/warnings.h"
#include "torchrig/io/torch_archive.h"

namespace torchrig::detail {
namespace {

// In the order of the inputs. Empty if the file has none that can be read.
std::vector<StoredTensor> example_tensors(const Pt2Archive& archive) {
  try {
    const Blob record = archive.zip().record("data/sample_inputs/" + archive.name() + ".pt");
    if (!record.is_in_file()) return {};
    TorchArchive examples(ZipArchive(record.file, record.offset, record.size));
    return list_tensors(examples).tensors;
  } catch (const Error&) {
    return {};
  }
}

}  // namespace

void describe_layers(const Draft& draft, Layers& layers) {
  std::unordered_map<ValueId, uint32_t> owners;
  for (size_t i = 0; i < draft.payloads.size(); ++i)
    owners[draft.graph.inputs[i]] = draft.owners[i];
  for (const Graph* graph : graphs_in(draft.graph)) {
    for (const Node& node : graph->nodes) {
      if (node.calls("aten::batch_norm")) layers[node.layer()].is_batch_norm = true;
      const Operand* sparse = node.argument("sparse");
      const Operand* weight = node.argument("weight");
      if (sparse != nullptr && weight != nullptr && sparse->constant.isBool() &&
          sparse->constant.toBool())
        layers[owners.contains(weight->value) ? owners[weight->value] : node.layer()]
            .has_sparse_gradient = true;
    }
  }
  // A module that calls the operator may have other buffers, which are not equal among ranks.
  for (size_t i = 0; i < draft.payloads.size(); ++i) {
    const std::string key = key_of(draft.payloads[i]);
    if (draft.roles[i] == Draft::Role::Buffer && !key.starts_with("running_") &&
        key != "num_batches_tracked")
      layers[draft.owners[i]].is_batch_norm = false;
  }
}

void find_ties_without_values(Draft& draft) {
  auto& payloads = draft.payloads;
  const std::vector<uint32_t> reads = count_reads(draft.graph, draft.values.size());
  std::unordered_map<ValueId, size_t> read;
  std::multimap<uint32_t, size_t> unread;
  for (size_t i = 0; i < payloads.size(); ++i) {
    if (payloads[i].stored.blob) continue;
    if (reads[draft.graph.inputs[i]] > 0) {
      read[draft.graph.inputs[i]] = i;
    } else {
      unread.emplace(draft.owners[i], i);
    }
  }
  for (const Node& node : draft.graph.nodes) {
    for (const ValueId value : reads_of(node)) {
      const auto found = read.find(value);
      if (found == read.end() || draft.owners[found->second] == node.layer()) continue;
      const Pt2Archive::Payload& used = payloads[found->second];
      const auto [first, last] = unread.equal_range(node.layer());
      const auto own = std::find_if(first, last, [&](const auto& entry) {
        return key_of(payloads[entry.second]) == key_of(used) &&
               payloads[entry.second].stored.sizes == used.stored.sizes;
      });
      if (own == last) continue;
      payloads[own->second].record = used.record;
      unread.erase(own);
    }
  }
  std::vector<std::string> unsure;
  for (const auto& [layer, i] : unread) {
    if (draft.roles[i] == Draft::Role::Parameter) unsure.push_back(quote(payloads[i].stored.name));
  }
  if (!unsure.empty()) {
    rank_zero_warn_once(
        "A program from the meta device does not show whether these unused parameters are tied to "
        "others: " +
        comma_list(unsure, 10) + ". If so, call tie() before you load the weights.");
  }
}

void require_no_lost_writes(const Draft& draft) {
  for (const Graph* graph : graphs_in(draft.graph)) {
    for (const Node& node : graph->nodes) {
      // The assignment leaves nothing but this question.
      if (!node.calls("aten::_has_compatible_shallow_copy_type") || !node.operands[0].reads_value())
        continue;
      const ValueInfo& target = draft.values[node.operands[0].value];
      if (target.name.starts_with("b_") || target.name.starts_with("p_"))
        fail_on(
            draft.archive.path(), "its model assigns to the `.data` of ", quote(target.name),
            ", which export drops. Write to it with copy_(), or export in a mode that does not.");
    }
  }
}

void require_distinct_examples(const Draft& draft) {
  const std::vector<uint32_t> reads = count_reads(draft.graph, draft.values.size());
  const std::vector<ExportedValue>& inputs = draft.interface->signature.inputs();
  std::vector<size_t> tensors;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].is_tensor) tensors.push_back(i);
  }
  const auto is_read = [&](size_t i) {
    return reads[draft.graph.inputs[draft.payloads.size() + i]] > 0;
  };
  if (std::ranges::all_of(tensors, is_read)) return;
  const std::vector<StoredTensor> examples = example_tensors(draft.archive);
  if (examples.size() != tensors.size()) return;
  const std::vector<size_t> firsts = first_of_same(examples);
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (examples[i].numel() == 0 || is_read(tensors[i]) == is_read(tensors[firsts[i]])) continue;
    fail_on(draft.archive.path(), "one tensor was the example for both ",
            quote(inputs[tensors[firsts[i]]].name), " and ", quote(inputs[tensors[i]].name),
            ", so the program ignores one of them. Export it with a clone() for one, or with "
            "torchrig.export().");
  }
}

}  // namespace torchrig::detail
