#pragma once

#include <ATen/core/Tensor.h>

#include "torchrig/cpu/kernels/layer_kernels.h"

// The float32 tensors that fused operators make. Their memory is kept for the next call.
namespace torchrig::detail {

/// The kernels for this processor, or null.
const LayerKernels* present_kernels();

/// Whether a kernel may read it: on the CPU, of that dtype, with elements, and with no gradient
/// due.
bool is_readable(const at::Tensor& tensor, at::ScalarType dtype = at::kFloat);

/// With no gaps. `inner` is the dimension whose elements are adjacent: -1, or 1 for channels last.
at::Tensor new_activation(at::IntArrayRef sizes, int64_t inner = -1);
at::Tensor new_activation(at::IntArrayRef sizes, at::IntArrayRef strides);
bool is_laid_out(const at::Tensor& tensor, int64_t inner);
/// The tensor itself if it is laid out so, and else a copy.
at::Tensor laid_out(const at::Tensor& tensor, int64_t inner = -1);

/// The inputs are broadcast to the sizes of `out`, which has no gaps.
void compute_chain(std::span<const ChainStep> steps, at::TensorList inputs, const at::Tensor& out);

}  // namespace torchrig::detail
