#include "torchrig/cpu/product_choice.h"

#include <algorithm>

namespace torchrig::detail {
namespace {

// A product has a short side, and two long ones, which are those of the large matrix.
constexpr int64_t kLeastLong = 128;
constexpr int64_t kLeastShort = 8;
// From this size on, the large matrix comes from memory, and an even shorter side gains.
constexpr int64_t kLeastUncached = 1 << 20;
constexpr int64_t kLeastShortUncached = 4;
constexpr int64_t kMostShort = 512;
constexpr int64_t kMostDepth = 256;
// From this short side on, packing the large matrix pays too, if that is longer than kMostShort.
constexpr int64_t kLeastShortToPack = 384;

std::optional<Streamed> choose_for_zen3(const Product& p) {
  const auto [shorter, longer] = std::minmax(p.rows, p.depth);
  if (p.columns < kLeastLong || longer < kLeastLong || shorter > kMostShort ||
      shorter < (longer >= kLeastUncached / p.columns ? kLeastShortUncached : kLeastShort)) {
    return std::nullopt;
  }
  // Each thread packs all of `left`, which only many columns pay for.
  if (p.right.row_stride == 1 && p.depth >= kLeastLong && p.rows <= kMostShort &&
      p.columns >= (p.rows <= 128 ? 2 : 4) * p.rows) {
    return Streamed::kRightByColumns;
  }
  if (p.depth <= p.rows && p.depth <= kMostDepth &&
      (p.right.row_stride != 1 || p.depth < kLeastLong)) {
    return Streamed::kOut;
  }
  if (p.right.column_stride != 1) return std::nullopt;
  if (p.rows <= kMostRowsByRows) return Streamed::kRightByRows;
  if (shorter >= kLeastShortToPack && std::min(longer, p.columns) > kMostShort)
    return Streamed::kOut;
  return std::nullopt;
}

// On Zen 5, MKL reaches only the peak of AVX2, which is half the processor's. So packing pays too.
bool gains_packed_on_zen5(const Product& p) {
  return std::min(p.rows, p.depth) >= 32 && std::max(p.rows, p.depth) >= 64 && p.columns >= 64;
}

// On a Xeon, MKL has good kernels for what fits the caches, and for many rows, so only a part of
// Zen 3's shapes gains.
bool gains_on_xeon(const Product& p, Streamed streamed) {
  const auto [shorter, longer] = std::minmax(p.rows, p.depth);
  const auto has_kib = [&, longer = longer](int64_t kib) {
    return longer >= kib * 256 / p.columns;
  };
  // The last terms make sure that each of two threads has enough work for what it packs.
  if (streamed == Streamed::kOut)
    return p.depth <= 128 && has_kib(1024) && (p.depth > 32 || p.rows >= 384);
  if (streamed == Streamed::kRightByColumns) {
    const bool fills_vectors = p.rows % 16 == 0 && p.depth >= 256;
    return has_kib(p.rows > 128 ? 4096 : fills_vectors ? 256 : 1024) && p.columns >= 256;
  }
  // MKL reads `right` in place too, but slowly where its rows fall on the same sets of the cache.
  const bool rows_collide = p.right.row_stride % 1024 == 0;
  return shorter >= kLeastShort && has_kib(1024) && (p.rows <= 48 || rows_collide);
}

}  // namespace

std::optional<Streamed> choose_streamed(const Product& product, Bounds bounds) {
  const auto streamed = choose_for_zen3(product);
  if (!streamed && bounds == Bounds::kZen5 && gains_packed_on_zen5(product)) return Streamed::kOut;
  if (streamed && bounds == Bounds::kXeon && !gains_on_xeon(product, *streamed))
    return std::nullopt;
  return streamed;
}

int64_t least_convolution_channels(Bounds bounds) {
  return bounds == Bounds::kZen3 ? 64 : 128;
}

}  // namespace torchrig::detail
