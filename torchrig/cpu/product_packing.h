// Copies matrices into the layouts that tiles read, and results back. This has no include guard, as
// product_kernel.cpp includes it once for each instruction set, after product_tiles.h.

namespace torchrig::detail::HWY_NAMESPACE {

// Calls `put(i, row)` for each row of the transpose of a 4 by 4 block.
template <typename Put>
HWY_INLINE void transpose_block(const float* from, int64_t stride, const Put& put) {
  const hn::FixedTag<float, 4> four;
  const auto a = hn::LoadU(four, from);
  const auto b = hn::LoadU(four, from + stride);
  const auto c = hn::LoadU(four, from + (2 * stride));
  const auto d = hn::LoadU(four, from + (3 * stride));
  const auto low_ac = hn::InterleaveLower(four, a, c);
  const auto low_bd = hn::InterleaveLower(four, b, d);
  const auto high_ac = hn::InterleaveUpper(four, a, c);
  const auto high_bd = hn::InterleaveUpper(four, b, d);
  put(0, hn::InterleaveLower(four, low_ac, low_bd));
  put(1, hn::InterleaveUpper(four, low_ac, low_bd));
  put(2, hn::InterleaveLower(four, high_ac, high_bd));
  put(3, hn::InterleaveUpper(four, high_ac, high_bd));
}

// to = from + beta * to, where the columns of `to` are adjacent. With a beta of 0, it is not read.
inline void copy_matrix(MatrixView from, int64_t rows, int64_t columns, float* to, int64_t stride,
                        float beta = 0) {
  const auto put = [&](auto tag, auto values, int64_t row, int64_t column) HWY_ATTR {
    float* const place = to + (row * stride) + column;
    if (beta != 0) values = hn::MulAdd(hn::Set(tag, beta), hn::LoadU(tag, place), values);
    hn::StoreU(values, tag, place);
  };
  int64_t done_rows = 0;
  int64_t done_columns = 0;
  if (from.column_stride == 1) {
    done_rows = rows;
    done_columns = columns / kLanes * kLanes;
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t c = 0; c < done_columns; c += kLanes)
        put(Floats(), hn::LoadU(Floats(), from.from(r, 0).data + c), r, c);
    }
  } else if (from.row_stride == 1) {
    done_rows = rows / 4 * 4;
    done_columns = columns / 4 * 4;
    for (int64_t r = 0; r < done_rows; r += 4) {
      for (int64_t c = 0; c < done_columns; c += 4) {
        transpose_block(from.from(r, c).data, from.column_stride, [&](int i, auto row) HWY_ATTR {
          put(hn::FixedTag<float, 4>(), row, r + i, c);
        });
      }
    }
  }
  const hn::FixedTag<float, 1> one;
  for (int64_t r = done_columns == columns ? done_rows : 0; r < rows; ++r) {
    for (int64_t c = r < done_rows ? done_columns : 0; c < columns; ++c)
      put(one, hn::LoadU(one, from.from(r, c).data), r, c);
  }
}

// Lays a matrix out as panels of kTileColumns, one after the other. Zeros fill the last one up.
inline void pack_panels(MatrixView from, int64_t depth, int64_t columns, float* to) {
  for (int64_t c = 0; c < columns; c += kTileColumns, to += depth * kTileColumns) {
    if (columns - c < kTileColumns) std::fill_n(to, depth * kTileColumns, 0.0F);
    copy_matrix(from.from(0, c), depth, std::min(kTileColumns, columns - c), to, kTileColumns);
  }
}

// Lays `rows` rows out as strips of kTileRows, each by columns. It may read up to `readable` rows.
inline void pack_strips(MatrixView from, int64_t rows, int64_t depth, int64_t readable, float* to) {
  for (int64_t r = 0; r < rows; r += kTileRows, to += depth * kStripFloats) {
    if (from.row_stride == 1 && r + kStripFloats <= readable) {
      for (int64_t k = 0; k < depth; ++k)
        std::memcpy(to + (k * kStripFloats), from.from(r, k).data, kStripFloats * sizeof(float));
    } else {
      copy_matrix(from.from(r, 0).transposed(), depth, std::min(kStripFloats, readable - r), to,
                  kStripFloats);
    }
  }
}

}  // namespace torchrig::detail::HWY_NAMESPACE
