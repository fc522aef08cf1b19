#include "torchrig/pool/row_lookup.h"

#include <ATen/ATen.h>

#include "torchrig/core/tensors.h"

namespace torchrig::detail {
namespace {

// In the time of one scattered read, a disk delivers about this much of a long one.
constexpr int64_t kBytesForASeek = 64 << 10;

}  // namespace

at::Tensor look_up_in_source(const Region& region, const at::Tensor& table,
                             const at::Tensor& indices) {
  const bool is_readable = region.host.defined() || region.is_verbatim();
  if (!is_readable || table.dim() != 2 || !table.is_contiguous() || table.is_conj() ||
      table.is_neg() || !indices.is_cpu() || indices.is_nested() ||
      indices.layout() != at::kStrided ||
      (indices.scalar_type() != at::kLong && indices.scalar_type() != at::kInt)) {
    return {};
  }
  const int64_t row_bytes = table.size(1) * table.element_size();
  if (indices.numel() * (row_bytes + kBytesForASeek) > region.bytes) return {};
  const at::Tensor rows = indices.to(at::kLong).contiguous();
  std::vector<int64_t> offsets;
  for (const int64_t row : std::span(rows.const_data_ptr<int64_t>(), rows.numel())) {
    if (row < 0 || row >= table.size(0)) return {};
    offsets.push_back((table.storage_offset() * table.element_size()) + (row * row_bytes));
  }

  at::DimVector sizes(indices.sizes());
  sizes.push_back(table.size(1));
  at::Tensor result = at::empty(sizes, table.scalar_type());
  const auto row_of_result = [&](size_t i) {
    return bytes_of(result).subspan(i * row_bytes, row_bytes);
  };
  if (region.host.defined()) {
    for (size_t i = 0; i < offsets.size(); ++i)
      std::ranges::copy(bytes_of(region.host).subspan(offsets[i], row_bytes),
                        row_of_result(i).begin());
    return result;
  }
  const InputFile& file = *region.parts[0].stored.blob->file;
  for (const int64_t offset : offsets) file.will_read(region.file_offset() + offset, row_bytes);
  for (size_t i = 0; i < offsets.size(); ++i)
    file.read(region.file_offset() + offsets[i], row_of_result(i));
  file.require_unchanged();
  return result;
}

}  // namespace torchrig::detail
