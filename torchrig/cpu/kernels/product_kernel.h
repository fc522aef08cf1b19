#pragma once

#include <cstdint>

// Float32 matrix products in which one dimension is short, so that the large matrix is used only a
// few times. Such a product cannot afford a pass that rearranges that matrix. These kernels read it
// where it is, and fetch its next block from memory while they multiply the present one.
//
// This header and its source use nothing of LibTorch.
namespace torchrig::detail {

/// A matrix in someone else's memory. Strides count elements.
struct MatrixView {
  const float* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  MatrixView from(int64_t row, int64_t column) const {
    return {data + (row * row_stride) + (column * column_stride), row_stride, column_stride};
  }
  MatrixView transposed() const { return {data, column_stride, row_stride}; }
};

/// Which matrix is the large one.
enum class Streamed : uint8_t {
  kRightByRows,     ///< `right`, whose column stride is 1. For up to kMostRowsByRows rows.
  kRightByColumns,  ///< `right`, whose row stride is 1.
  kOut,             ///< Takes any shape and strides, as it packs both operands.
};

constexpr int64_t kMostRowsByRows = 128;

/// out = alpha * left * right + beta * out. With a beta of 0, `out` is not read. No size is 0.
struct Product {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  MatrixView left = {};
  MatrixView right = {};
  float* out = nullptr;
  int64_t out_stride = 0;  ///< Between rows. Columns are adjacent.
  float alpha = 1;
  float beta = 0;
  Streamed streamed = Streamed::kOut;
};

/// Runs on the calling thread. The order of an element's terms does not depend on `columns`, and
/// for kOut not on `rows` either, so a product that is cut that way gives the same bits.
using ProductKernel = void (*)(const Product&);

enum class InstructionSet : uint8_t { kAvx2, kAvx512, kNeon };

/// Null if this build has none for that set. The caller makes sure that the processor has it.
ProductKernel product_kernel(InstructionSet set);

}  // namespace torchrig::detail
