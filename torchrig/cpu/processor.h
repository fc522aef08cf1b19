#pragma once

#include <optional>

#include <c10/core/ScalarType.h>

#include "torchrig/cpu/product_choice.h"

namespace torchrig::detail {

/// The vectors that LibTorch's own kernels use, so ATEN_CPU_CAPABILITY holds for ours too.
std::optional<InstructionSet> instruction_set();

/// None unless this is a kind of processor on which our products were measured to beat LibTorch's.
std::optional<Bounds> measured_bounds();

/// Whether the processor multiplies bfloat16, or float16, without converting it first.
bool has_instructions_for(c10::ScalarType half);

/// Whether it sums the products of four bytes in one instruction, and has what Highway takes for
/// granted beside that.
bool has_int8_dot_product();

}  // namespace torchrig::detail
