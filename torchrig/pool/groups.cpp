#include "torchrig/pool/groups.h"

#include <unordered_set>

#include <ATen/ATen.h>

#include "torchrig/core/share.h"
#include "torchrig/core/storage.h"
#include "torchrig/core/tensors.h"
#include "torchrig/io/pack_format.h"
#include "torchrig/module/tree.h"
#include "torchrig/pool/weights.h"

namespace torchrig {
namespace {

// Where each tensor of a group sits in the group's block.
struct BlockLayout {
  struct Entry {
    GroupShape::Buffer place;
    bool is_parameter;
    int64_t offset = 0;
    std::vector<at::Tensor> handles = {};  // All that are tied to it, itself too.
  };

  explicit BlockLayout(const Group& group) {
    std::vector<Entry> all;
    std::unordered_set<const void*> seen;
    for (const ModuleView& member : group) {
      const detail::ModuleTree tree(member);
      for (const auto& node : tree.nodes) {
        if (node.is_leaf && seen.insert(node.module.identity()).second)
          leaves.push_back(node.module);
      }
      for (const auto& slot : tree.slots) {
        if (slot.tensor.layout() != at::kStrided)
          detail::fail(detail::quote(slot.name), " is sparse, and cannot be in a group.");
        all.push_back({{tree.nodes[slot.node].module, slot.key, slot.tensor}, slot.is_parameter});
      }
    }
    std::ranges::stable_sort(all, {}, [](const Entry& entry) {
      return entry.is_parameter ? 0 : entry.place.tensor.scalar_type() == at::kFloat ? 1 : 2;
    });
    std::vector<at::Tensor> tensors;
    tensors.reserve(all.size());
    for (const Entry& entry : all) tensors.push_back(entry.place.tensor);
    const std::vector<size_t> first = detail::first_of_same(tensors);
    for (size_t i = 0; i < all.size(); ++i) all[first[i]].handles.push_back(tensors[i]);
    for (Entry& entry : all) {
      if (entry.handles.empty()) continue;
      entry.offset = bytes;
      bytes +=
          detail::round_up(static_cast<int64_t>(entry.place.tensor.nbytes()), detail::kBlockBytes);
      entries.push_back(std::move(entry));
    }
  }

  at::ScalarType dtype() const {
    const at::ScalarType first = entries[0].place.tensor.scalar_type();
    const auto agrees = [&](const Entry& e) {
      return !e.is_parameter || e.place.tensor.scalar_type() == first;
    };
    return std::ranges::all_of(entries, agrees) ? first : at::kByte;
  }

  static at::Tensor view(const Entry& entry, const at::Tensor& block_bytes) {
    const at::Tensor& like = entry.place.tensor;
    return block_bytes.narrow(0, entry.offset, static_cast<int64_t>(like.nbytes()))
        .view(like.scalar_type())
        .view(like.sizes());
  }

  std::vector<Entry> entries;
  std::vector<ModuleView> leaves;
  int64_t bytes = 0;
};

at::Tensor flatten_group(const BlockLayout& layout) {
  if (layout.entries.empty()) return {};
  const at::NoGradGuard no_grad;
  const at::Tensor block = at::zeros(
      {layout.bytes}, at::dtype(at::kByte).device(layout.entries[0].place.tensor.device()));
  for (const auto& entry : layout.entries)
    BlockLayout::view(entry, block).copy_(entry.place.tensor);
  return block.view(layout.dtype());
}

void require_own_memory(const BlockLayout& layout) {
  for (const auto& entry : layout.entries) {
    detail::require_unpooled(entry.place.tensor, entry.place.key);
    detail::require_unsharded(entry.place.tensor, {}, "save() it, and load an unsharded module.");
  }
}

}  // namespace

GroupShape group_to_shape(const Group& group) {
  const BlockLayout layout(group);
  GroupShape shape{{}, {}, {}, layout.leaves};
  for (const auto& entry : layout.entries) {
    shape.shapes.push_back(entry.place.tensor.sizes().vec());
    if (entry.is_parameter) {
      shape.parameters.push_back(entry.place.tensor);
    } else {
      shape.buffers.push_back(entry.place);
    }
  }
  return shape;
}

GroupBatch group_to_batch(const Group& group) {
  const BlockLayout layout(group);
  std::unordered_map<const void*, std::string> names;
  for (size_t i = 0; i < group.size(); ++i) {
    const FullNames own(group[i], std::to_string(i));
    for (const auto& entry : own.modules()) names.emplace(entry.module.identity(), entry.full_name);
  }
  GroupBatch batch{flatten_group(layout), {}};
  for (const ModuleView& leaf : layout.leaves)
    batch.module_names.push_back(names.at(leaf.identity()));
  return batch;
}

GroupBatch group_to_batch(const Group& group, const FullNames& names) {
  const BlockLayout layout(group);
  GroupBatch batch{flatten_group(layout), {}};
  for (const ModuleView& leaf : layout.leaves)
    batch.module_names.push_back(names.of(leaf).full_name);
  return batch;
}

GroupBatch group_to_batch(const Group& group, const ModuleView& root) {
  return group_to_batch(group, full_names(root));
}

void bind_group(const Group& group, const at::Tensor& block) {
  const BlockLayout layout(group);
  if (layout.entries.empty()) return;
  const int64_t given = block.defined() ? static_cast<int64_t>(block.nbytes()) : 0;
  if (!block.defined() || given < layout.bytes || !block.is_contiguous() ||
      detail::address_of(block).byte % 16 != 0) {
    detail::fail("The group needs a contiguous block of ", layout.bytes,
                 " bytes, aligned to 16, but this one has ", given,
                 ". Use one from group_to_batch().");
  }
  require_own_memory(layout);
  const c10::InferenceMode trainable(false);
  const at::Tensor bytes = detail::flat_view(block).view(at::kByte);
  for (const auto& entry : layout.entries) {
    const at::Tensor view = BlockLayout::view(entry, bytes);
    for (const at::Tensor& handle : entry.handles) detail::replace_data(handle, view);
  }
}

void release_group(const Group& group) {
  const BlockLayout layout(group);
  require_own_memory(layout);
  for (const auto& entry : layout.entries) {
    if (entry.place.tensor.numel() == 0) continue;
    detail::rehome(entry.handles,
                   entry.place.tensor.is_meta() ? at::kCPU : entry.place.tensor.device(),
                   "torchrig: " + detail::quote(entry.place.key) +
                       " was released. Call bind_group() or load() before using it.");
  }
}

}  // namespace torchrig
