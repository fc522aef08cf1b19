#include "torchrig/core/sparse.h"

#include <ATen/ATen.h>
#include <ATen/SparseCsrTensorUtils.h>

#include "torchrig/core/tensors.h"

namespace torchrig::detail {
namespace {

constexpr auto kSparseLayouts = std::to_array<std::pair<std::string_view, at::Layout>>({
    {"coo", at::kSparse},
    {"csr", at::kSparseCsr},
    {"csc", at::kSparseCsc},
    {"bsr", at::kSparseBsr},
    {"bsc", at::kSparseBsc},
});

}  // namespace

std::string sparse_layout_name(at::Layout layout) {
  for (const auto& [name, known] : kSparseLayouts) {
    if (known == layout) return std::string(name);
  }
  return {};
}

std::optional<at::Layout> sparse_layout_named(std::string_view name) {
  for (const auto& [known, layout] : kSparseLayouts) {
    if (known == name) return layout;
  }
  return std::nullopt;
}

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
  if (layout == at::kSparse) {
    at::_validate_sparse_coo_tensor_args(parts.at(0), parts.at(1), sizes, is_coalesced);
    return at::_sparse_coo_tensor_unsafe(parts[0], parts[1], sizes, options, is_coalesced);
  }
  at::_validate_sparse_compressed_tensor_args(parts.at(0), parts.at(1), parts.at(2), sizes, layout);
  return at::_sparse_compressed_tensor_unsafe(parts[0], parts[1], parts[2], sizes, options);
}

void replace_sparse_data(const at::Tensor& tensor, const at::Tensor& data) {
  if (tensor.is_sparse()) return replace_data(tensor, data);
  // A shallow copy leaves out the parts of the other layouts.
  const auto* parts = at::sparse_csr::get_sparse_csr_impl(data);
  at::sparse_csr::get_sparse_csr_impl(tensor)->set_member_tensors(
      parts->compressed_indices(), parts->plain_indices(), parts->values(), data.sizes());
}

void assign_sparse(const at::Tensor& tensor, const at::Tensor& values) {
  const c10::InferenceMode alike(tensor.is_inference());
  const at::NoGradGuard no_grad;
  at::OptionalIntArrayRef block;
  const at::DimVector block_size =
      tensor.layout() == at::kSparseBsr || tensor.layout() == at::kSparseBsc
          ? at::sparse_csr::getBlockSize(tensor)
          : at::DimVector();
  if (!block_size.empty()) block = block_size;
  const at::Tensor fitting =
      values.layout() == tensor.layout() ? values : values.to_sparse(tensor.layout(), block);
  replace_sparse_data(tensor,
                      fitting.to(tensor.device(), tensor.scalar_type(), false, /*copy=*/true));
}

}  // namespace torchrig::detail
