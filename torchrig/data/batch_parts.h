#pragma once

#include <optional>
#include <ranges>
#include <tuple>
#include <typeinfo>
#include <vector>

#include <ATen/core/Tensor.h>
#include <torch/data/example.h>

#pragma GCC visibility push(default)
namespace torchrig::detail {

/// Whether a type cannot own a tensor. A path is a range of paths.
template <typename Type>
consteval bool is_plain_data() {
  if constexpr (std::ranges::range<Type>) {
    using Item = std::ranges::range_value_t<Type>;
    return std::same_as<Item, std::remove_const_t<Type>> || std::is_arithmetic_v<Item>;
  } else {
    return std::is_trivially_copyable_v<Type> && !std::is_pointer_v<Type>;
  }
}

/// False for a class that is derived from one.
template <typename Type>
constexpr bool kIsExample = false;
template <typename Data, typename Target>
constexpr bool kIsExample<torch::data::Example<Data, Target>> = true;

/// Calls `visit` with each tensor in the batch, and each other part that has a to(device). Calls
/// `opaque` with the type of each part that may hold tensors, but does not show them.
template <typename Batch, typename Visit, typename Opaque>
void for_each_movable(Batch& batch, const Visit& visit, const Opaque& opaque) {
  [[maybe_unused]] const auto each = [&](auto&... part) {
    (for_each_movable(part, visit, opaque), ...);
  };
  if constexpr (std::same_as<Batch, at::Tensor>) {
    if (batch.defined()) visit(batch);
  } else if constexpr (requires { device_parts(batch); }) {
    auto parts = device_parts(batch);
    std::apply(
        [&]<typename... Parts>(Parts&&... part) {
          static_assert((std::is_lvalue_reference_v<Parts> && ...),
                        "device_parts() must return references, as std::tie does");
          each(part...);
        },
        std::move(parts));
  } else if constexpr (requires(at::Device device) { batch = batch.to(device); }) {
    visit(batch);
  } else if constexpr (is_plain_data<Batch>()) {
    return;
  } else if constexpr (std::ranges::range<Batch>) {
    for (auto&& item : batch) each(item);
    // It is no container, so it may have more than its items.
    if constexpr (std::is_class_v<Batch> && !requires { typename Batch::value_type; })
      opaque(typeid(Batch));
  } else if constexpr (requires { std::tuple_size<Batch>::value; }) {
    std::apply(each, batch);
  } else if constexpr (requires { batch = std::nullopt, *batch; }) {
    if (batch) each(*batch);
  } else if constexpr (requires { typename Batch::DataType; }) {
    each(batch.data);
    if constexpr (requires { batch.target; }) each(batch.target);
    if constexpr (!kIsExample<Batch>) opaque(typeid(Batch));
  } else {
    opaque(typeid(Batch));
  }
}

template <typename Batch>
std::vector<at::Tensor*> tensors_in(void* batch) {
  std::vector<at::Tensor*> tensors;
  for_each_movable(
      *static_cast<Batch*>(batch),
      [&]<typename Part>(Part& part) {
        if constexpr (std::same_as<Part, at::Tensor>) tensors.push_back(&part);
      },
      [](const std::type_info& /*type*/) {});
  return tensors;
}

}  // namespace torchrig::detail
#pragma GCC visibility pop
