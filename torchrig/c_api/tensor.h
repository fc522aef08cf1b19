#pragma once

#include <ATen/core/Tensor.h>

#include "torchrig/c_api/boundary.h"

struct torchrig_tensor : torchrig::c_api::Handle<0x726f736e65742e72> {
  static constexpr const char* kTypeName = "torchrig_tensor";

  explicit torchrig_tensor(at::Tensor given, bool is_weight = false);

  /// The caller may change a tensor where LibTorch does not see it, or free its memory. But weights
  /// and recorded results are read-only to the caller.
  bool is_read_only() const { return described.defined() || value.grad_fn(); }
  /// The same tensor, or a copy if the caller could change it, for whatever outlasts this call.
  at::Tensor to_keep(at::Device device) const;

  at::Tensor value;
  /// For a weight, an alias that keeps what `info` points to when the model moves.
  at::Tensor described;
  torchrig_tensor_info info{};
};

namespace torchrig::c_api {

torchrig_dtype dtype_code(at::ScalarType dtype);

/// Throws unless LibTorch can use such an array. `strides` may be null.
void check_layout(const void* data, at::ScalarType dtype, int32_t ndim, const int64_t* sizes,
                  const int64_t* strides);

/// Gives each place a new handle in C's order, or null for an undefined tensor. If it throws, all
/// are null.
void give_tensors(std::span<at::Tensor> tensors, std::span<torchrig_tensor*> places);
void give_tensor(at::Tensor tensor, torchrig_tensor*& place);

/// Sets the places to null, unless the call's `inputs` are among them.
std::span<torchrig_tensor*> results(torchrig_tensor** places, size_t count, ArgumentName name,
                                    const torchrig_tensor* const* inputs, size_t input_count);

}  // namespace torchrig::c_api
