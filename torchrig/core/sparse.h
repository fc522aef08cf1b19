#pragma once

#include <vector>

#include <ATen/core/Tensor.h>

// Sparse tensors of any layout, as the dense tensors that they are made of.
namespace torchrig::detail {

bool has_sparse_layout(const at::Tensor& tensor);

/// Its indices, in one or two tensors, and then its values. They share its memory.
std::vector<at::Tensor> sparse_parts(const at::Tensor& sparse);
at::Tensor from_sparse_parts(at::TensorList parts, at::IntArrayRef sizes, at::Layout layout,
                             bool is_coalesced);

/// replace_data() for two sparse tensors of one layout.
void replace_sparse_data(const at::Tensor& tensor, const at::Tensor& data);

}  // namespace torchrig::detail
