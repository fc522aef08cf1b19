// Highway includes this file once for each instruction set.

#include "torchrig/cpu/kernels/layer_kernels.h"

#include <atomic>
#include <cmath>
#include <cstring>
#include <numbers>
#include <ranges>
#include <utility>
#include <vector>

#define HWY_DISABLED_TARGETS (~(HWY_AVX2 | HWY_AVX3 | HWY_NEON | HWY_EMU128 | HWY_SCALAR))
#define HWY_TARGET_INCLUDE "torchrig/cpu/kernels/layer_kernels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#if HWY_TARGET != HWY_EMU128 && HWY_TARGET != HWY_SCALAR
HWY_BEFORE_NAMESPACE();
namespace torchrig::detail::HWY_NAMESPACE {
void run_product(const Product& product);
}
// clang-format off
#include "torchrig/cpu/kernels/vectors.h"
#include "torchrig/cpu/kernels/product_tiles.h"
#include "torchrig/cpu/kernels/product_packing.h"
#include "torchrig/cpu/kernels/activations.h"
#include "torchrig/cpu/kernels/elementwise.h"
#include "torchrig/cpu/kernels/gradients.h"
#include "torchrig/cpu/kernels/linear.h"
#include "torchrig/cpu/kernels/low_rank.h"
#include "torchrig/cpu/kernels/winograd.h"
#include "torchrig/cpu/kernels/depthwise.h"
#include "torchrig/cpu/kernels/attention.h"
// clang-format on

namespace torchrig::detail::HWY_NAMESPACE {
constexpr LayerKernels kLayerKernels{.linear = linear,
                                     .add_low_rank = add_low_rank,
                                     .convolution = convolution,
                                     .depthwise_convolution = depthwise_convolution,
                                     .max_pool = max_pool,
                                     .mean_pool = mean_pool,
                                     .attention = attention,
                                     .normalize = normalize,
                                     .finish = finish,
                                     .fold_norm = fold_norm,
                                     .chain_gradients = chain_gradients,
                                     .cross_entropy = cross_entropy,
                                     .chain = run_chain,
                                     .finish_rows = finish_rows};
}
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
const torchrig::detail::LayerKernels* torchrig::detail::layer_kernels(InstructionSet set) {
  if (set == InstructionSet::kAvx2) return HWY_CHOOSE_AVX2(kLayerKernels);
  if (set == InstructionSet::kAvx512) return HWY_CHOOSE_AVX3(kLayerKernels);
  return HWY_CHOOSE_NEON(kLayerKernels);
}
#endif
