#include "torchrig/comm/transports/reduce_kernel.h"

#include <ATen/Dispatch.h>
#include <ATen/OpMathType.h>

#include "torchrig/core/vectorize.h"

namespace torchrig::detail {
namespace {

template <Reduce Op, typename Value>
inline Value combine(Value a, Value b) {
  // A NaN differs from itself, and wins.
  if constexpr (Op == Reduce::Min) {
    return b < a || b != b ? b : a;  // NOLINT(misc-redundant-expression)
  } else if constexpr (Op == Reduce::Max) {
    return b > a || b != b ? b : a;  // NOLINT(misc-redundant-expression)
  } else {
    return static_cast<Value>(a + b);
  }
}

template <Reduce Op, typename T>
TORCHRIG_WIDE_VECTORS void reduce_as(T* out, std::span<const std::byte* const> inputs,
                                     size_t count) {
  using Wide = at::opmath_type<T>;
  constexpr size_t kTile = 512;
  const auto input = [&](size_t k) { return reinterpret_cast<const T*>(inputs[k]); };
  const auto ranks = static_cast<Wide>(inputs.size());
  if (inputs.size() == 2) {
    const T* first = input(0);
    const T* second = input(1);
#pragma omp simd
    for (size_t i = 0; i < count; ++i) {
      const Wide both = combine<Op, Wide>(first[i], second[i]);
      out[i] = static_cast<T>(Op == Reduce::Mean ? both / 2 : both);
    }
    return;
  }
  std::array<Wide, kTile> tile;  // NOLINT(*-member-init)
  for (size_t at = 0; at < count; at += kTile) {
    const size_t length = std::min(kTile, count - at);
    const T* first = input(0) + at;
    const T* second = input(1) + at;
#pragma omp simd
    for (size_t i = 0; i < length; ++i) tile[i] = combine<Op, Wide>(first[i], second[i]);
    for (size_t k = 2; k < inputs.size(); ++k) {
      const T* next = input(k) + at;
#pragma omp simd
      for (size_t i = 0; i < length; ++i) tile[i] = combine<Op, Wide>(tile[i], next[i]);
    }
#pragma omp simd
    for (size_t i = 0; i < length; ++i) {
      out[at + i] = static_cast<T>(Op == Reduce::Mean ? tile[i] / ranks : tile[i]);
    }
  }
}

template <typename T>
void reduce_with(Reduce op, T* out, std::span<const std::byte* const> inputs, size_t count) {
  if (op == Reduce::Sum) reduce_as<Reduce::Sum>(out, inputs, count);
  if (op == Reduce::Min) reduce_as<Reduce::Min>(out, inputs, count);
  if (op == Reduce::Max) reduce_as<Reduce::Max>(out, inputs, count);
  if constexpr (!std::is_integral_v<T>) {
    if (op == Reduce::Mean) reduce_as<Reduce::Mean>(out, inputs, count);
  }
}

}  // namespace

void reduce_elements(std::byte* out, std::span<const std::byte* const> inputs, size_t count,
                     c10::ScalarType dtype, Reduce op) {
  if (dtype == at::kLong) {
    reduce_with(op, reinterpret_cast<int64_t*>(out), inputs, count);
    return;
  }
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, dtype, "all_reduce", [&] {
    reduce_with(op, reinterpret_cast<scalar_t*>(out), inputs, count);
  });
}

}  // namespace torchrig::detail
