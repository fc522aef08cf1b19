#include "torchrig/pool/region.h"

#include <ATen/ATen.h>

#include "torchrig/core/storage.h"
#include "torchrig/core/tensors.h"
#include "torchrig/io/pack_format.h"

namespace torchrig::detail {

at::Tensor place_in(const at::Tensor& bytes, const at::Tensor& layout) {
  return at::from_blob(
      static_cast<std::byte*>(bytes.data_ptr()) + (layout.storage_offset() * layout.element_size()),
      layout.sizes(), layout.strides(), layout.scalar_type());
}

int64_t Region::room() const {
  return round_up(bytes, kBlockBytes);
}

bool Region::is_verbatim() const {
  const at::Tensor& layout = parts[0].layout;
  const StoredTensor& stored = parts[0].stored;
  return !host.defined() && parts.size() == 1 && stored.dtype == layout.scalar_type() &&
         stored.blob->is_in_file() && !stored.conjugate && !stored.negate &&
         layout.is_non_overlapping_and_dense() &&
         (layout.strides() == stored.strides || (layout.is_contiguous() && stored.is_contiguous()));
}

void Region::read(std::span<std::byte> out) const {
  const at::Tensor memory = at::from_blob(out.data(), {std::ssize(out)}, at::kByte);
  for (const Part& part : parts) {
    if (!verified) part.stored.verify();
    part.stored.read_into(place_in(memory, part.layout));
  }
}

c10::Storage rehome(at::TensorList handles, at::Device device, const std::string& absent_message) {
  const c10::InferenceMode trainable(false);
  const at::Tensor shape = at::empty_like(handles[0], at::kMeta);
  const at::Tensor empty = at::empty({0}, shape.options().device(device));
  empty.unsafeGetTensorImpl()->set_sizes_and_strides(shape.sizes(), shape.strides());
  empty.storage().set_nbytes(shape.nbytes());
  for (const at::Tensor& handle : handles) replace_data(handle, empty);
  detail::make_absent(empty.storage(), absent_message);
  return empty.storage();
}

}  // namespace torchrig::detail
