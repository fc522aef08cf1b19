#include <ATen/DLConvertor.h>

#include "torchrig/c_api/tensor.h"

using namespace torchrig::c_api;

torchrig_status torchrig_tensor_from_dlpack(DLManagedTensorVersioned* source,
                                            torchrig_tensor** tensor) {
  return guarded(__func__, [&] {
    torchrig_tensor*& made = result(tensor, "tensor");
    if (required(source, "source")->version.major != DLPACK_MAJOR_VERSION)
      fail("`source` is of DLPack ", source->version.major,
           ". Give a DLManagedTensorVersioned of version ", DLPACK_MAJOR_VERSION, '.');
    // Not every LibTorch adds the offset.
    DLManagedTensorVersioned plain = *source;
    DLTensor& described = plain.dl_tensor;
    described.data = static_cast<char*>(described.data) + std::exchange(described.byte_offset, 0);
    check_layout(described.data, at::toScalarType(described.dtype), described.ndim, described.shape,
                 described.strides);
    const auto is_ours = std::make_shared<bool>(false);
    const at::Tensor shared = at::fromDLPackVersioned(&plain, [source, is_ours](void*) {
      if (*is_ours && source->deleter != nullptr) source->deleter(source);
    });
    const bool is_read_only = (source->flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0;
    made = new torchrig_tensor(is_read_only ? shared.clone() : shared);
    *is_ours = true;
  });
}

torchrig_status torchrig_tensor_to_dlpack(const torchrig_tensor* tensor,
                                          DLManagedTensorVersioned** shared) {
  return guarded(__func__, [&] {
    DLManagedTensorVersioned*& made = result(shared, "shared");
    const torchrig_tensor& own = checked(tensor, "tensor");
    made = at::toDLPackVersioned(own.value.detach());
    // LibTorch would not see a write: to a weight that we have packed, or to a value in a record.
    if (own.is_read_only()) made->flags |= DLPACK_FLAG_BITMASK_READ_ONLY;
  });
}
