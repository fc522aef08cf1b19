// Highway includes this file once for each instruction set, and again where one has dot products.

#include <cmath>
#include <cstring>
#include <utility>
#include <vector>

#include "torchrig/cpu/kernels/layer_kernels.h"

#define HWY_DISABLED_TARGETS \
  (~(HWY_AVX2 | HWY_AVX3 | HWY_AVX3_DL | HWY_NEON | HWY_NEON_BF16 | HWY_EMU128 | HWY_SCALAR))
#define HWY_TARGET_INCLUDE "torchrig/cpu/kernels/int8_kernel.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#if HWY_TARGET != HWY_EMU128 && HWY_TARGET != HWY_SCALAR
HWY_BEFORE_NAMESPACE();
// clang-format off
#include "torchrig/cpu/kernels/vectors.h"
#include "torchrig/cpu/kernels/product_tiles.h"
#include "torchrig/cpu/kernels/product_packing.h"
#include "torchrig/cpu/kernels/int8_rounding.h"
#include "torchrig/cpu/kernels/int8_linear.h"
// clang-format on
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
torchrig::detail::LinearKernel torchrig::detail::int8_linear_kernel(InstructionSet set,
                                                                    bool has_dot_product) {
  // An older compiler has no kernel with dot products.
  const auto choose = [&](LinearKernel without, LinearKernel with) {
    return has_dot_product && with != nullptr ? with : without;
  };
  if (set == InstructionSet::kAvx2) return HWY_CHOOSE_AVX2(int8_linear);
  if (set == InstructionSet::kAvx512)
    return choose(HWY_CHOOSE_AVX3(int8_linear), HWY_CHOOSE_AVX3_DL(int8_linear));
  return choose(HWY_CHOOSE_NEON(int8_linear), HWY_CHOOSE_NEON_BF16(int8_linear));
}
#endif
