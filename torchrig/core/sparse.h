#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include <ATen/core/Tensor.h>

// Sparse tensors of any layout, as the dense tensors that they are made of.
namespace torchrig::detail {

bool has_sparse_layout(const at::Tensor& tensor);

/// "coo", "csr", "csc", "bsr" or "bsc".
std::string sparse_layout_name(at::Layout layout);
std::optional<at::Layout> sparse_layout_named(std::string_view name);

/// Its indices, in one or two tensors, and then its values. They share its memory.
std::vector<at::Tensor> sparse_parts(const at::Tensor& sparse);
/// Throws c10::Error unless the indices fit.
at::Tensor from_sparse_parts(at::TensorList parts, at::IntArrayRef sizes, at::Layout layout,
                             bool is_coalesced);

/// replace_data() for two sparse tensors of one layout.
void replace_sparse_data(const at::Tensor& tensor, const at::Tensor& data);

/// Gives a sparse tensor a copy of `values`, of any layout, dtype and device.
void assign_sparse(const at::Tensor& tensor, const at::Tensor& values);

}  // namespace torchrig::detail
