// Cuts a product into blocks that fit the caches. Highway includes this file once for each
// instruction set.

#include "torchrig/cpu/kernels/product_kernel.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <utility>

#include "torchrig/cpu/kernels/work.h"

// Tiles are arrays of registers, which vectors of no fixed size cannot be.
#define HWY_DISABLED_TARGETS (~(HWY_AVX2 | HWY_AVX3 | HWY_NEON | HWY_EMU128 | HWY_SCALAR))
#define HWY_TARGET_INCLUDE "torchrig/cpu/kernels/product_kernel.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#if HWY_TARGET != HWY_EMU128 && HWY_TARGET != HWY_SCALAR
HWY_BEFORE_NAMESPACE();
// clang-format off
#include "torchrig/cpu/kernels/vectors.h"
#include "torchrig/cpu/kernels/product_tiles.h"
#include "torchrig/cpu/kernels/product_packing.h"
// clang-format on

namespace torchrig::detail::HWY_NAMESPACE {
namespace {

// Enough for each of the three ways below, with their lengths rounded up.
float* scratch() {
  struct alignas(64) Memory {
    std::array<float, 160 << 10> floats;
  };
  thread_local const auto memory = std::make_unique_for_overwrite<Memory>();
  return memory->floats.data();
}

// The transposed product: six columns of `right` at a time meet all of `left`, which is packed.
void stream_right_by_columns(const Product& p) {
  const int64_t row_step = even_piece(p.rows, 128, kTileColumns);
  const int64_t depth_step =
      even_piece(p.depth, std::min<int64_t>(kPackedFloats / row_step, 2048), kLineFloats);
  float* const packed = scratch();
  float* const sums = packed + (depth_step * row_step);
  for (int64_t k = 0; k < p.depth; k += depth_step) {
    const int64_t depth = std::min(depth_step, p.depth - k);
    for (int64_t r = 0; r < p.rows; r += row_step) {
      const int64_t rows = std::min(row_step, p.rows - r);
      pack_panels(p.left.from(r, k).transposed(), depth, rows, packed);
      for (int64_t first = 0; first < p.columns; first += kBatchRows) {
        const int64_t columns = std::min(kBatchRows, p.columns - first);
        for (int64_t c = 0; c < columns; c += kTileRows) {
          multiply_panels<Duty::kFetchLeft>(
              {.depth = depth,
               .left = p.right.from(k, first + c).data,
               .left_stride = p.right.column_stride,
               .right = packed,
               .out = sums + (c * row_step),
               .out_stride = row_step,
               .alpha = p.alpha,
               .fetch_step = pieces(kLineFloats, pieces(rows, kTileColumns))},
              std::min<int64_t>(kTileRows, columns - c), pieces(rows, kLanes) * kLanes);
        }
        copy_matrix({sums, 1, row_step}, rows, columns, p.out + (r * p.out_stride) + first,
                    p.out_stride, k == 0 ? p.beta : 1);
      }
    }
  }
}

// Multiplies all rows by one panel of `right`, which the first tile packs for the others. The tiles
// have nearly equal heights, since a low one cannot keep the processor busy.
void multiply_unpacked_panel(Tile tile, int64_t tiles, int64_t height, int64_t high_tiles) {
  multiply_tiles<Duty::kPackRight>(tile, height, 1);
  tile.right = tile.packed_right;
  move_down(tile, height);
  multiply_tiles<Duty::kFetchBlock>(tile, height, high_tiles - 1);
  move_down(tile, height * (high_tiles - 1));
  multiply_tiles<Duty::kFetchBlock>(tile, height - 1, tiles - high_tiles);
}

// Takes `right` in blocks that are wide and shallow. Memory delivers long runs fastest, and a deep
// block falls on a few sets of the cache where the stride is a power of two.
void stream_right_by_rows(const Product& p) {
  const int64_t depth_step = even_piece(p.depth, p.rows <= 24 ? 32 : p.rows <= 48 ? 48 : 64, 8);
  const int64_t column_step = even_piece(p.columns, p.rows <= 64 ? 1024 : 768, kTileColumns);
  const int64_t tiles = pieces(p.rows, kTileRows);
  const int64_t height = pieces(p.rows, tiles);
  float* const panel = scratch();
  float* const sums = panel + (depth_step * kTileColumns);
  float* const left = sums + (column_step * p.rows);
  for (int64_t first = 0; first < p.columns; first += column_step) {
    const int64_t columns = std::min(column_step, p.columns - first);
    for (int64_t k = 0; k < p.depth; k += depth_step) {
      const int64_t depth = std::min(depth_step, p.depth - k);
      copy_matrix(p.left.from(0, k), p.rows, depth, left, depth);
      const int64_t next = k + depth < p.depth ? (k + depth) * p.right.row_stride : columns;
      BlockPrefetch next_block(address(p.right.data, first + next), depth, columns,
                               p.right.row_stride, tiles * pieces(columns, kTileColumns));
      for (int64_t c = 0; c < columns; c += kTileColumns) {
        MatrixView right = p.right.from(k, first + c);
        if (columns - c < kTileColumns) {
          std::fill_n(panel, depth * kTileColumns, 0.0F);
          pack_panels(right, depth, columns - c, panel);
          right = {panel, kTileColumns, 1};
        }
        multiply_unpacked_panel({.depth = depth,
                                 .left = left,
                                 .left_stride = depth,
                                 .right = right.data,
                                 .out = sums + (c * p.rows),
                                 .out_stride = kTileColumns,
                                 .alpha = p.alpha,
                                 .beta = k == 0 ? 0.0F : 1.0F,
                                 .block = &next_block,
                                 .right_stride = right.row_stride,
                                 .packed_right = panel},
                                tiles, height, p.rows - ((height - 1) * tiles));
      }
    }
    for (int64_t c = 0; c < columns; c += kTileColumns) {
      copy_matrix({sums + (c * p.rows), kTileColumns, 1}, p.rows,
                  std::min(kTileColumns, columns - c), p.out + first + c, p.out_stride, p.beta);
    }
  }
}

// Packs both operands, and goes through `out` six rows at a time.
void stream_out(const Product& p) {
  const int64_t depth_step = even_piece(p.depth, 256, 1);
  const int64_t column_step = even_piece(p.columns, kPackedFloats / depth_step, kTileColumns);
  float* const right = scratch();
  float* const left = right + (depth_step * column_step);
  for (int64_t k = 0; k < p.depth; k += depth_step) {
    const int64_t depth = std::min(depth_step, p.depth - k);
    for (int64_t c = 0; c < p.columns; c += column_step) {
      const int64_t columns = std::min(column_step, p.columns - c);
      pack_panels(p.right.from(k, c), depth, columns, right);
      for (int64_t first = 0; first < p.rows; first += kBatchRows) {
        const int64_t rows = std::min(kBatchRows, p.rows - first);
        pack_strips(p.left.from(first, k), rows, depth, p.rows - first, left);
        for (int64_t r = 0; r < rows; r += kTileRows) {
          multiply_panels<Duty::kFetchOut>({.depth = depth,
                                            .left = left + (r / kTileRows * depth * kStripFloats),
                                            .right = right,
                                            .out = p.out + ((first + r) * p.out_stride) + c,
                                            .out_stride = p.out_stride,
                                            .alpha = p.alpha,
                                            .beta = k == 0 ? p.beta : 1},
                                           std::min<int64_t>(kTileRows, rows - r), columns);
        }
      }
    }
  }
}

}  // namespace

void run_product(const Product& product) {
  if (product.streamed == Streamed::kRightByRows) stream_right_by_rows(product);
  if (product.streamed == Streamed::kRightByColumns) stream_right_by_columns(product);
  if (product.streamed == Streamed::kOut) stream_out(product);
}

}  // namespace torchrig::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
torchrig::detail::ProductKernel torchrig::detail::product_kernel(InstructionSet set) {
  if (set == InstructionSet::kAvx2) return HWY_CHOOSE_AVX2(run_product);
  if (set == InstructionSet::kAvx512) return HWY_CHOOSE_AVX3(run_product);
  return HWY_CHOOSE_NEON(run_product);
}
#endif
