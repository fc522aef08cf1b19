#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "torchrig/io/tensor_file.h"
#include "torchrig/module/tree.h"

// Note [Digests]
// An adapter or a head is right only on the weights that it was trained on. So its file records a
// digest of the parameters and the running statistics that it leaves as they are: the sum, modulo
// 2^64, of XXH3's 64-bit hash of each one's elements in row-major order. A tie counts once. Names
// are no part of it, so a model has the same digest inside a wrapper, and a quantized file records
// what each of its weights counted for before. It guards against mistakes, and not against forgery.
namespace torchrig::detail {

/// Whether it is a parameter, or a norm's running statistics.
bool counts_in_digest(const ModuleTree::Slot& slot);
uint64_t digest_of(const at::Tensor& tensor);

/// Records the digest of the parameters that are not `is_saved`, which is by slot. It does nothing
/// if there are none, or if one has no values here, as when it is fully sharded.
void record_base_digest(const ModuleTree& tree, const std::vector<bool>& is_saved,
                        Metadata& metadata);
/// Empty if the file records none.
std::optional<uint64_t> recorded_base_digest(const TensorFile& file);

}  // namespace torchrig::detail
