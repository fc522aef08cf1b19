#pragma once

#include <cstddef>
#include <span>

#include <c10/core/ScalarType.h>

#include "torchrig/comm/transports/reduce_op.h"

namespace torchrig::detail {

/// Combines `count` elements of two or more inputs, in their order. `out` may be one of them.
/// Half-precision values are added in float32 and rounded once.
void reduce_elements(std::byte* out, std::span<const std::byte* const> inputs, size_t count,
                     c10::ScalarType dtype, Reduce op);

}  // namespace torchrig::detail
