#include "torchrig/module/state_dict.h"

#include "torchrig/core/intercept.h"
#include "torchrig/core/share.h"
#include "torchrig/core/sparse.h"
#include "torchrig/core/storage.h"
#include "torchrig/core/tensors.h"
#include "torchrig/core/text.h"
#include "torchrig/core/unset.h"
#include "torchrig/module/digest.h"
#include "torchrig/module/key_matching.h"
#include "torchrig/module/share_files.h"
#include "torchrig/module/stock_layers.h"

namespace torchrig {
namespace {

// Gives memory to the targets that have none: released ones on their device, meta ones on the CPU.
void materialize(const detail::ModuleTree& tree,
                 const std::vector<const detail::ModuleTree::Slot*>& targets) {
  const c10::InferenceMode trainable(false);
  for (const auto* slot : targets) detail::require_changeable(slot->tensor, slot->name);
  std::vector<at::Tensor> memory(tree.slots.size());
  for (const auto* slot : targets) {
    if (slot->tensor.has_storage() && detail::is_absent(slot->tensor.storage()) &&
        !detail::Share::of(slot->tensor) && !detail::is_unset(slot->tensor)) {
      const auto bytes = static_cast<int64_t>(slot->tensor.storage().nbytes());
      detail::make_present(slot->tensor.storage(),
                           at::empty({bytes}, slot->tensor.options().dtype(at::kByte)));
    }
    if (slot->tensor.is_meta()) memory[slot->first] = at::empty_like(slot->tensor, at::kCPU);
  }
  for (const auto& slot : tree.slots) {
    if (memory[slot.first].defined()) {
      detail::replace_data(slot.tensor, memory[slot.first]);
    } else if (slot.tensor.is_meta() && slot.key == "num_batches_tracked") {
      detail::replace_data(slot.tensor, at::zeros_like(slot.tensor, at::kCPU));
    }
  }
}

// Gives the targets memory, and has `write` fill them.
void fill_slots(const detail::ModuleTree& tree,
                const std::vector<const detail::ModuleTree::Slot*>& targets,
                const std::function<void()>& write) {
  materialize(tree, targets);
  std::vector<at::Tensor> tensors;
  tensors.reserve(targets.size());
  for (const auto* slot : targets) tensors.push_back(slot->tensor);
  const bool sets_any = std::ranges::any_of(tensors, &detail::is_unset);
  {
    detail::UnsetAccess access(tensors);
    write();
    access.mark_written(tensors);
  }
  if (sets_any) detail::flatten_rnn_weights(tree);
}

// Runs the two stages of a load. If the module is fully sharded all ranks do, and agree after each.
void check_then_write(const detail::ModuleTree& tree, const std::function<void()>& check,
                      const std::function<void()>& write) {
  std::vector<at::Tensor> tensors;
  tensors.reserve(tree.slots.size());
  for (const auto& slot : tree.slots) tensors.push_back(slot.tensor);
  const auto holders = detail::holders_of(tensors);
  for (const auto* stage : {&check, &write})
    holders ? holders->together("load() of a fully sharded model", *stage) : (*stage)();
}

void copy_into_slot(const at::Tensor& target, const at::Tensor& value) {
  if (detail::has_sparse_layout(target)) return detail::assign_sparse(target, value);
  at::Tensor dense = detail::has_sparse_layout(value) ? value.to_dense() : value;
  if (target.dim() == 0) dense = dense.squeeze();
  const auto share = detail::Share::unless_gathered(target);
  const auto given = detail::Share::unless_gathered(dense);
  if (share && given) {
    detail::copy_share(*given, dense, *share, target);
  } else if (share) {
    share->assign(target, dense);
  } else {
    target.copy_(dense);
  }
}

void copy_into_module(const detail::ModuleTree& tree, const detail::KeyMatch& match,
                      const std::vector<at::Tensor>& values) {
  std::vector<const detail::ModuleTree::Slot*> targets;
  targets.reserve(match.pairs.size());
  for (const auto& pair : match.pairs) {
    detail::require_values(values[pair.source]);
    targets.push_back(pair.slot);
  }
  fill_slots(tree, targets, [&] {
    const c10::InferenceMode any_target;
    for (const auto& [slot, source, transposed] : match.pairs)
      copy_into_slot(slot->tensor, transposed ? values[source].t() : values[source]);
  });
}

}  // namespace

NamedTensors state_dict(const ModuleView& module) {
  NamedTensors tensors("Tensor");
  for (auto& slot : detail::ModuleTree(module).slots) {
    if (slot.is_persistent) tensors.insert(std::move(slot.name), slot.tensor.detach());
  }
  return tensors;
}

LoadReport load_state_dict(const ModuleView& module, const NamedTensors& tensors,
                           const LoadOptions& options) {
  const std::string prefix = options.key.empty() ? "" : options.key + '.';
  std::vector<at::Tensor> values;
  detail::Offer offer{
      .origin = "The state dict", .tensors = {}, .same_values = [&](size_t a, size_t b) {
        return detail::same_elements(values[a], values[b]) ||
               at::allclose(values[a], values[b].to(values[a]), 0, 0, true);
      }};
  for (const auto& item : tensors) {
    if (!item.key().starts_with(prefix)) continue;
    if (!item->defined() || item->is_meta()) {
      detail::fail(detail::quote(item.key()), " in the state dict has no values.");
    }
    values.push_back(*item);
    offer.tensors.push_back(
        {item.key().substr(prefix.size()), item->scalar_type(), item->sizes().vec()});
  }
  const detail::ModuleTree tree(module);
  detail::KeyMatch match;
  check_then_write(
      tree, [&] { match = detail::match_keys(tree, offer, options); },
      [&] { copy_into_module(tree, match, values); });
  return std::move(match.report);
}

void detail::read_into_module(const ModuleTree& tree, const FileMatch& match) {
  const NoInterception hidden;
  std::vector<const ModuleTree::Slot*> targets;
  std::vector<std::pair<const StoredTensor*, at::Tensor>> jobs;
  for (const auto& [slot, stored] : match) {
    stored.verify();
    targets.push_back(slot);
    if (!Share::unless_gathered(slot->tensor)) jobs.emplace_back(&stored, slot->tensor);
  }
  fill_slots(tree, targets, [&] {
    for (const auto* slot : targets) {
      if (!slot->tensor.is_inference()) slot->tensor.unsafeGetTensorImpl()->bump_version();
    }
    read_all_into(jobs);
  });
  for (const auto& [slot, stored] : match) {
    if (const auto share = Share::unless_gathered(slot->tensor))
      read_into_share(stored, slot->tensor, *share);
  }
}

LoadReport load(const ModuleView& module, const std::filesystem::path& path,
                const LoadOptions& options) {
  const detail::ModuleTree tree(module);
  LoadReport report;
  detail::FileMatch match;
  check_then_write(
      tree, [&] { match = detail::match_file(tree, TensorFile(path), options, report); },
      [&] { detail::read_into_module(tree, match); });
  return report;
}

void save(const ModuleView& module, const std::filesystem::path& path, const SaveOptions& options) {
  NamedTensors tensors("Tensor");
  const detail::ModuleTree tree(module);
  if (detail::any_is_unset()) detail::name_unset(tree.named_tensors());
  const std::vector<bool> chosen = tree.chosen(options.only);
  std::vector<bool> is_saved(tree.slots.size());
  for (size_t i = 0; i < tree.slots.size(); ++i) {
    const auto& slot = tree.slots[i];
    if (!chosen[i] || !slot.is_persistent) continue;
    std::string name = options.rename ? options.rename(slot.name) : slot.name;
    if (name.empty()) continue;
    if (tensors.contains(name)) {
      detail::fail("SaveOptions::rename gives two tensors the name ", detail::quote(name), '.');
    }
    const at::Tensor tensor = slot.tensor.detach();
    const bool transposed = tensor.dim() == 2 && detail::is_listed(options.transpose, slot.name);
    tensors.insert(std::move(name), transposed ? tensor.t() : tensor);
    is_saved[i] = true;
  }
  if (tensors.is_empty() && options.only == Only::Trainable)
    detail::fail("The module has no trainable parameter, so there is nothing to save.");
  Metadata metadata = options.metadata;
  if (options.only == Only::Trainable && path.extension() == ".safetensors")
    detail::record_base_digest(tree, is_saved, metadata);
  detail::write_with_shares(tensors, [&](const detail::ValuesOf& values_of) {
    detail::write_tensors(tensors, path, metadata,
                          {.dtype = options.dtype, .max_shard_bytes = options.max_shard_bytes},
                          values_of);
  });
}

}  // namespace torchrig
