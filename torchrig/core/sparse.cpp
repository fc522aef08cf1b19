#include "torchrig/core/sparse.h"

#include <ATen/ATen.h>
#include <ATen/SparseCsrTensorUtils.h>

#include "torchrig/core/tensors.h"

namespace torchrig::detail {

bool has_sparse_layout(const at::Tensor& tensor) {
  return tensor.is_sparse() || at::sparse_csr::is_sparse_compressed(tensor);
}

std::vector<at::Tensor> sparse_parts(const at::Tensor& sparse) {
  const at::NoGradGuard no_grad;
  if (sparse.is_sparse()) return {sparse._indices(), sparse._values()};
  if (sparse.layout() == at::kSparseCsr || sparse.layout() == at::kSparseBsr)
    return {sparse.crow_indices(), sparse.col_indices(), sparse.values()};
  return {sparse.ccol_indices(), sparse.row_indices(), sparse.values()};
}

at::Tensor from_sparse_parts(at::TensorList parts, at::IntArrayRef sizes, at::Layout layout,
                             bool is_coalesced) {
  const auto options = parts.back().options().layout(layout);
  return layout == at::kSparse
             ? at::_sparse_coo_tensor_unsafe(parts.at(0), parts.at(1), sizes, options, is_coalesced)
             : at::_sparse_compressed_tensor_unsafe(parts.at(0), parts.at(1), parts.at(2), sizes,
                                                    options);
}

void replace_sparse_data(const at::Tensor& tensor, const at::Tensor& data) {
  if (tensor.is_sparse()) return replace_data(tensor, data);
  // A shallow copy leaves out the parts of the other layouts.
  const auto* parts = at::sparse_csr::get_sparse_csr_impl(data);
  at::sparse_csr::get_sparse_csr_impl(tensor)->set_member_tensors(
      parts->compressed_indices(), parts->plain_indices(), parts->values(), data.sizes());
}

}  // namespace torchrig::detail
