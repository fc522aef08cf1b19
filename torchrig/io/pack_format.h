#pragma once

#include "torchrig/io/contents.h"
#include "torchrig/io/tensor_file.h"

// A pack is a safetensors file with one tensor of bytes a group. Its metadata lists the tensors
// in each group, and the checksum of each tensor.
namespace torchrig::detail {

/// Tensors start at multiples of this, in packs, flat blocks and arenas.
constexpr int64_t kBlockBytes = 512;

/// Writes groups of tensors, in this order. A tensor with `tied_to` set takes no room.
/// `fetch` is called twice for each of the others, so that only one need be in memory.
void write_pack(const std::vector<std::vector<TensorInfo>>& groups,
                const std::function<at::Tensor(const std::string& name)>& fetch,
                const std::filesystem::path& path);

/// The tensors in the groups of a pack. Any other safetensors file is returned as it is.
Contents unpack(Contents file, const std::filesystem::path& path);

}  // namespace torchrig::detail
