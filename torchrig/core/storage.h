#pragma once

#include <string>

#include <ATen/core/Tensor.h>

// Memory comes and goes beneath a storage, so that every tensor and view on it follows.
namespace torchrig::detail {

/// Frees the storage's memory. Its tensors keep their shapes, and any access to their data, from
/// any thread, throws a c10::Error with this message.
void make_absent(const c10::Storage& storage, const std::string& message);
bool is_absent(const c10::Storage& storage);

/// Points the storage at memory that the caller owns.
void make_present(const c10::Storage& storage, void* memory);
/// Points the storage at a tensor's memory, and keeps that alive.
void make_present(const c10::Storage& storage, const at::Tensor& memory);

/// Marks a storage whose memory a ModelPool decides about.
void set_pooled(const c10::Storage& storage, bool pooled);
/// Throws if the tensor is in such a storage: a change to it would not last.
void require_unpooled(const at::Tensor& tensor, const std::string& name);

}  // namespace torchrig::detail
