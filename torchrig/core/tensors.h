#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

namespace torchrig::detail {

/// Python's name for a dtype, without the "torch.".
std::string dtype_name(at::ScalarType dtype);

/// The bytes of a CPU tensor that fills its memory without gaps, in memory order.
std::span<std::byte> bytes_of(const at::Tensor& dense);

/// The values of `tensor` as a contiguous tensor outside autograd. Copies only if it must.
at::Tensor plain_values(const at::Tensor& tensor);
/// The same on the CPU.
at::Tensor plain_cpu(const at::Tensor& tensor);

/// A one-dimensional view of a tensor that fills its memory without gaps, in memory order.
at::Tensor flat_view(const at::Tensor& dense);

/// The tensor itself, or its view as reals if it is complex.
at::Tensor as_real(const at::Tensor& tensor);

/// Whether two tensors of one shape keep their elements in the same order, without gaps.
bool same_dense_layout(const at::Tensor& a, const at::Tensor& b);

/// Whether the tensor has all bytes of its storage, each once.
bool fills_its_storage(const at::Tensor& tensor);

/// How many elements lie from the first to the last of a strided tensor, both included.
int64_t element_span(at::IntArrayRef sizes, at::IntArrayRef strides);

/// Points every handle of `tensor` at the memory of `data`. Unlike Tensor::set_data it can go to
/// and from the meta device.
void replace_data(const at::Tensor& tensor, const at::Tensor& data);

/// Whether two tensors are names for the very same elements, in the same order.
bool same_elements(const at::Tensor& a, const at::Tensor& b);

/// For each tensor, the index of the first that has the same elements. Takes linear time.
std::vector<size_t> first_of_same(at::TensorList tensors);

/// Remembers which tensor one was, or that it was undefined, without keeping its memory.
class TensorIdentity {
 public:
  explicit TensorIdentity(const at::Tensor& tensor = {}) : weak_(tensor.getIntrusivePtr()) {}
  bool is(const at::Tensor& tensor) const {
    return weak_._unsafe_get_target() == tensor.unsafeGetTensorImpl();
  }
  bool has_gone() const { return weak_.expired(); }
  /// Undefined if it has gone.
  at::Tensor lock() const { return at::Tensor(weak_.lock()); }

 private:
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> weak_;
};

/// Where a tensor's first element is. `space` tells apart the storages that have no address.
struct Address {
  const void* space = nullptr;
  uintptr_t byte = 0;
  auto operator<=>(const Address&) const = default;
};
Address address_of(const at::Tensor& tensor);

}  // namespace torchrig::detail
