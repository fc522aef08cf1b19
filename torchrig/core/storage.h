#pragma once

#include <memory>
#include <string>

#include <ATen/core/Tensor.h>

// Memory comes and goes beneath a storage, so that every tensor and view on it follows.
namespace torchrig::detail {

/// Frees the storage's memory. Its tensors keep their shapes, and any access to their data, from
/// any thread, throws a c10::Error with this message. It keeps `owner` alive meanwhile.
void make_absent(const c10::Storage& storage, const std::string& message,
                 std::shared_ptr<void> owner = {});
bool is_absent(const c10::Storage& storage);
/// Unlike is_alias_of(), it takes absent storages.
bool on_one_storage(const at::Tensor& a, const at::Tensor& b);
/// A tensor whose storage is absent from the start.
at::Tensor without_memory(at::IntArrayRef sizes, at::IntArrayRef strides,
                          const at::TensorOptions& options,
                          const std::string& message = "This tensor has no memory.");

/// Points the storage at memory that the caller owns, or that `owner` keeps alive.
void make_present(const c10::Storage& storage, void* memory, std::shared_ptr<void> owner = {});
/// Points the storage at a tensor's memory, and keeps that alive.
void make_present(const c10::Storage& storage, const at::Tensor& memory);

/// Until the storage gets other memory, `refuse` is called where a pointer to write through would
/// be given out. Unless it throws, that is once. Older versions of LibTorch cannot do this.
void refuse_writes(const c10::Storage& storage, void (*refuse)(c10::StorageImpl*));
bool can_refuse_writes();

/// The Ownership record of a storage whose memory a ModelPool decides about.
struct PooledStorage {};

/// Throws if the tensor is in such a storage: a change to it would not last.
void require_unpooled(const at::Tensor& tensor, const std::string& name);
/// The same, and if it is frozen.
void require_changeable(const at::Tensor& tensor, const std::string& name);

}  // namespace torchrig::detail
