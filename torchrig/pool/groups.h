#pragma once

#include <string>
#include <vector>

#include "torchrig/module/module_view.h"
#include "torchrig/module/names.h"

#pragma GCC visibility push(default)
namespace torchrig {

/// Modules whose tensors are handled as one block.
using Group = std::vector<ModuleView>;

/// A group's tensors, depth first: parameters, then float32 buffers, then other buffers. A tied
/// tensor is listed once.
struct GroupShape {
  struct Buffer {
    ModuleView module;
    std::string key;
    at::Tensor tensor;
  };
  /// Those of the parameters, then those of the buffers.
  std::vector<std::vector<int64_t>> shapes;
  std::vector<at::Tensor> parameters;
  std::vector<Buffer> buffers;
  std::vector<ModuleView> leaves;
};

struct GroupBatch {
  /// The tensors of group_to_shape(), each contiguous and padded with zeros to a multiple of 512
  /// bytes. It has the parameters' dtype, or is bytes if they differ, and every tensor keeps its
  /// bits. Undefined if there are no tensors.
  at::Tensor tensor;
  /// The leaves' full names. Without a root, the group's modules are named "0", "1" and so on.
  std::vector<std::string> module_names;
};

GroupShape group_to_shape(const Group& group);

GroupBatch group_to_batch(const Group& group);
GroupBatch group_to_batch(const Group& group, const FullNames& names);
GroupBatch group_to_batch(const Group& group, const ModuleView& root);

/// Points the group's tensors into a block of group_to_batch()'s layout, on any device, without
/// copying. They keep the block alive.
void bind_group(const Group& group, const at::Tensor& block);

/// Takes their memory away. They keep their shapes, and using their values is an error.
void release_group(const Group& group);

}  // namespace torchrig
#pragma GCC visibility pop
