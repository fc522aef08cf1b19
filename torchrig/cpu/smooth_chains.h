#pragma once

#include "torchrig/cpu/activation_memory.h"

// Chains of smooth element-wise functions in training.
namespace torchrig::detail {

/// Whether a CpuTuning wants our kernels, and these are plain float32 tensors of one dense layout.
/// So a result in that layout has LibTorch's strides.
bool suit_training_kernels(at::TensorList tensors);

/// Backward keeps only the inputs, which must suit the training kernels, and makes the steps'
/// results again. A backward pass that needs a graph of its own runs on LibTorch's operators.
at::Tensor differentiable_chain(std::span<const ChainStep> steps, at::TensorList inputs);

}  // namespace torchrig::detail
