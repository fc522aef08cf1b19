#include "torchrig/core/tensors.h"

#include <unordered_map>

#include <ATen/ops/view_as_real.h>
#include <c10/util/hash.h>
#include <torch/csrc/autograd/variable.h>

#include "torchrig/core/storage.h"

namespace torchrig::detail {

std::string dtype_name(at::ScalarType dtype) {
  return std::string(c10::getDtypeNames(dtype).first);
}

std::span<std::byte> bytes_of(const at::Tensor& dense) {
  return {static_cast<std::byte*>(dense.data_ptr()), dense.nbytes()};
}

at::Tensor plain_values(const at::Tensor& tensor) {
  return tensor.detach().resolve_conj().resolve_neg().contiguous();
}

at::Tensor plain_cpu(const at::Tensor& tensor) {
  return plain_values(tensor.detach().cpu());
}

at::Tensor flat_view(const at::Tensor& dense) {
  return dense.detach().as_strided({dense.numel()}, {1});
}

at::Tensor as_real(const at::Tensor& tensor) {
  return tensor.is_complex() ? at::view_as_real(tensor) : tensor;
}

bool same_dense_layout(const at::Tensor& a, const at::Tensor& b) {
  if (!a.is_non_overlapping_and_dense()) return false;
  for (int64_t d = 0; d < a.dim(); ++d) {
    if (a.sizes()[d] > 1 && a.strides()[d] != b.strides()[d]) return false;
  }
  return true;
}

bool fills_its_storage(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && tensor.storage_offset() == 0 &&
         tensor.nbytes() == tensor.storage().nbytes();
}

int64_t element_span(at::IntArrayRef sizes, at::IntArrayRef strides) {
  if (std::ranges::find(sizes, 0) != sizes.end()) return 0;
  int64_t span = 1;
  for (size_t d = 0; d < sizes.size(); ++d) span += (sizes[d] - 1) * strides[d];
  return span;
}

void replace_data(const at::Tensor& tensor, const at::Tensor& data) {
  // The accumulator remembers the dtype and device that it was made for.
  if (auto* meta = torch::autograd::impl::get_autograd_meta(tensor);
      meta != nullptr && (tensor.dtype() != data.dtype() || tensor.device() != data.device())) {
    const std::scoped_lock lock(meta->mutex_);
    meta->grad_accumulator_.reset();
  }
  c10::TensorImpl& target = *tensor.unsafeGetTensorImpl();
  target.shallow_copy_from(data.getIntrusivePtr());
  // One that was made in inference mode has no count of versions, which an ordinary one needs.
  if (!target.is_inference() && !target.version_counter().enabled())
    target.set_version_counter(c10::VariableVersion(0));
}

Address address_of(const at::Tensor& tensor) {
  if (!tensor.has_storage() || tensor.numel() == 0) return {.space = tensor.unsafeGetTensorImpl()};
  const c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
  const auto base = is_absent(tensor.storage()) ? 0 : reinterpret_cast<uintptr_t>(storage->data());
  return {.space = base == 0 ? storage : nullptr,
          .byte = base + tensor.storage_offset() * tensor.element_size()};
}

bool same_elements(const at::Tensor& a, const at::Tensor& b) {
  if (a.is_same(b)) return true;
  return address_of(a) == address_of(b) && a.device() == b.device() && a.dtype() == b.dtype() &&
         a.sizes() == b.sizes() && a.is_conj() == b.is_conj() && a.is_neg() == b.is_neg() &&
         (a.strides() == b.strides() || same_dense_layout(a, b));
}

std::vector<size_t> first_of_same(at::TensorList tensors) {
  std::unordered_multimap<size_t, size_t> seen;
  seen.reserve(tensors.size());
  std::vector<size_t> first(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Address address = address_of(tensors[i]);
    const size_t hash = c10::get_hash(address.space, address.byte, tensors[i].numel());
    const auto [begin, end] = seen.equal_range(hash);
    const auto match = std::find_if(begin, end, [&](const auto& entry) {
      return same_elements(tensors[entry.second], tensors[i]);
    });
    first[i] = match != end ? match->second : seen.emplace(hash, i)->second;
  }
  return first;
}

}  // namespace torchrig::detail
