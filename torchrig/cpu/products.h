#pragma once

#include <ATen/core/Tensor.h>

#include "torchrig/cpu/product_choice.h"

namespace torchrig::detail {

/// From now on, the float32 mm, addmm and convolution_backward of all threads run on `kernel`, for
/// the shapes and strides within `bounds`. Null gives them all back to LibTorch.
void use_product_kernel(ProductKernel kernel, Bounds bounds = Bounds::kZen3);

/// Whether the tensor has that dtype, and is in CPU memory, with strides and nothing special about
/// it.
bool is_plain(const at::Tensor& tensor, at::ScalarType dtype);
inline bool is_plain_float(const at::Tensor& tensor) {
  return is_plain(tensor, at::kFloat);
}

/// For a kernel at BackendSelect to give its call to LibTorch's.
inline c10::DispatchKeySet to_backend(c10::DispatchKeySet keys) {
  return keys &
         c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
}

/// Whether the program has left the precision of float32 products as it is.
bool wants_full_precision();

}  // namespace torchrig::detail
