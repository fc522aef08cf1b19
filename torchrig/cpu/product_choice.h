#pragma once

#include <optional>

#include "torchrig/cpu/kernels/product_kernel.h"

// Which work our kernels take: that on which `./dev bench products` shows a gain. The choice is by
// shape, strides and processor alone, never by timing, so that a resumed run rounds as an unbroken
// one.
namespace torchrig::detail {

/// The sets of shapes, each named for the processor that it was measured on.
enum class Bounds : uint8_t { kZen3, kZen5, kXeon };

/// How to stream the product, of which only the sizes and the operands' strides are read. None if
/// LibTorch's kernel is as fast.
std::optional<Streamed> choose_streamed(const Product& product, Bounds bounds);

/// The channels from which Winograd's transforms pay.
int64_t least_convolution_channels(Bounds bounds);

}  // namespace torchrig::detail
