#pragma once

#include <vector>

#include <ATen/core/Tensor.h>

namespace torchrig::detail {

/// Sorts tensors into sets of one dtype whose ranges of memory overlap, as indices. Each set is in
/// order of address.
std::vector<std::vector<size_t>> overlap_sets(at::TensorList tensors);

/// How many elements the tensors have, where those that share memory count once.
int64_t count_distinct_elements(at::TensorList tensors);

}  // namespace torchrig::detail
