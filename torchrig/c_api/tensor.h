#pragma once

#include <ATen/core/Tensor.h>

#include "torchrig/c_api/boundary.h"

struct torchrig_tensor : torchrig::c_api::Handle<0x726f736e65742e72> {
  static constexpr const char* kTypeName = "torchrig_tensor";
  enum class Memory : uint8_t {
    Own,
    /// The caller may change it unseen, and free it with the handle.
    Callers,
    /// A weight's. Moving the model gives the weight other memory.
    Models,
  };

  torchrig_tensor(at::Tensor given, Memory memory);

  /// The same tensor, or a copy if the caller could change it, for whatever outlasts this call.
  at::Tensor to_keep(at::Device device) const;

  at::Tensor value;
  Memory memory;
  /// For a weight, an alias that keeps what `info` points to.
  at::Tensor described;
  torchrig_tensor_info info{};
};

namespace torchrig::c_api {

torchrig_dtype dtype_code(at::ScalarType dtype);

/// Throws unless LibTorch can use such an array. `strides` may be null.
void check_layout(const void* data, at::ScalarType dtype, int32_t ndim, const int64_t* sizes,
                  const int64_t* strides);

/// Dense, and in C's order.
at::Tensor in_c_order(at::Tensor tensor);

/// Gives each place a new handle, or null for an undefined tensor. If it throws, all are null.
void give_tensors(std::span<at::Tensor> tensors, std::span<torchrig_tensor*> places);
void give_tensor(at::Tensor tensor, torchrig_tensor*& place);

/// Sets the places to null.
std::span<torchrig_tensor*> results(torchrig_tensor** places, size_t count, ArgumentName name);

}  // namespace torchrig::c_api
