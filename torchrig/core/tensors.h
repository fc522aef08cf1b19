#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

namespace torchrig::detail {

/// Python's name for a dtype, without the "torch.".
std::string dtype_name(at::ScalarType dtype);

/// The bytes of a CPU tensor that fills its memory without gaps, in memory order.
std::span<std::byte> bytes_of(const at::Tensor& dense);

/// The values of `tensor` as a contiguous CPU tensor outside autograd. Copies only if it must.
at::Tensor plain_cpu(const at::Tensor& tensor);

/// A one-dimensional view of a tensor that fills its memory without gaps, in memory order.
at::Tensor flat_view(const at::Tensor& dense);

/// Whether two tensors of one shape keep their elements in the same order, without gaps.
bool same_dense_layout(const at::Tensor& a, const at::Tensor& b);

/// How many elements lie from the first to the last of a strided tensor, both included.
int64_t element_span(at::IntArrayRef sizes, at::IntArrayRef strides);

/// Points every handle of `tensor` at the memory of `data`. Unlike Tensor::set_data it can go to
/// and from the meta device.
void replace_data(const at::Tensor& tensor, const at::Tensor& data);

/// Whether two tensors are names for the very same elements, in the same order.
bool same_elements(const at::Tensor& a, const at::Tensor& b);

/// For each tensor, the index of the first that has the same elements. Takes linear time.
std::vector<size_t> first_of_same(at::TensorList tensors);

/// Where a tensor's first element is. `space` tells apart the storages that have no address.
struct Address {
  const void* space = nullptr;
  uintptr_t byte = 0;
  auto operator<=>(const Address&) const = default;
};
Address address_of(const at::Tensor& tensor);

/// Calls `hook` whenever backward has added to the gradient of `leaf`, as long as `owner` lives.
void after_gradient(const at::Tensor& leaf, std::weak_ptr<void> owner,
                    std::function<void(const at::Tensor&)> hook);

/// Whether `leaf` has such a hook that is not from after_gradient().
bool has_foreign_gradient_hook(const at::Tensor& leaf);

/// Removes the hooks that `owner` has on `leaf`.
void drop_gradient_hooks(const at::Tensor& leaf, const void* owner);

/// Adds `gradient` to that of `leaf`, which takes it over.
void add_gradient(const at::Tensor& leaf, at::Tensor gradient);

/// The same, and then calls the hooks of `leaf`, as backward does.
void accumulate_gradient(const at::Tensor& leaf, at::Tensor gradient);

}  // namespace torchrig::detail
