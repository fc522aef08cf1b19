// Copies matrices into the layouts that tiles read, and results back. This has no include guard, as
// product_kernel.cpp includes it once for each instruction set, after product_tiles.h.

namespace torchrig::detail::HWY_NAMESPACE {

// Four floats from each of every fourth row.
template <typename Tag>
HWY_INLINE auto load_quads(Tag tag, const float* from, int64_t stride) {
  if constexpr (hn::MaxLanes(Tag()) == 4) {
    return hn::LoadU(tag, from);
  } else {
    const hn::Half<Tag> half;
    return hn::Combine(tag, load_quads(half, from + (hn::MaxLanes(half) * stride), stride),
                       load_quads(half, from, stride));
  }
}

// Calls `put(i, row)` for each row of the transpose of a block of 4 columns, and a row for each
// lane.
template <typename Tag, typename Put>
HWY_INLINE void transpose_block(Tag tag, const float* from, int64_t stride, const Put& put) {
  const auto a = load_quads(tag, from, stride);
  const auto b = load_quads(tag, from + stride, stride);
  const auto c = load_quads(tag, from + (2 * stride), stride);
  const auto d = load_quads(tag, from + (3 * stride), stride);
  const auto low_ac = hn::InterleaveLower(tag, a, c);
  const auto low_bd = hn::InterleaveLower(tag, b, d);
  const auto high_ac = hn::InterleaveUpper(tag, a, c);
  const auto high_bd = hn::InterleaveUpper(tag, b, d);
  put(0, hn::InterleaveLower(tag, low_ac, low_bd));
  put(1, hn::InterleaveUpper(tag, low_ac, low_bd));
  put(2, hn::InterleaveLower(tag, high_ac, high_bd));
  put(3, hn::InterleaveUpper(tag, high_ac, high_bd));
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
    const auto transpose_columns = [&](auto tag) HWY_ATTR {
      constexpr int64_t kWidth = hn::MaxLanes(decltype(tag)());
      for (; done_columns + kWidth <= columns; done_columns += kWidth) {
        for (int64_t r = 0; r < done_rows; r += 4) {
          transpose_block(tag, from.from(r, done_columns).data, from.column_stride,
                          [&](int i, auto row) HWY_ATTR { put(tag, row, r + i, done_columns); });
        }
      }
    };
    transpose_columns(Floats());
    transpose_columns(hn::CappedTag<float, 8>());
    transpose_columns(hn::FixedTag<float, 4>());
  }
  const hn::FixedTag<float, 1> one;
  for (int64_t r = done_columns == columns ? done_rows : 0; r < rows; ++r) {
    for (int64_t c = r < done_rows ? done_columns : 0; c < columns; ++c)
      put(one, hn::LoadU(one, from.from(r, c).data), r, c);
  }
}

// Lays a matrix out as panels of kTileColumns, one after the other. Zeros fill the last vector up.
inline void pack_panels(MatrixView from, int64_t depth, int64_t columns, float* to) {
  for (int64_t c = 0; c < columns; c += kTileColumns, to += depth * kTileColumns) {
    const int64_t width = std::min(kTileColumns, columns - c);
    for (int64_t k = 0; k < depth && width % kLanes != 0; ++k)
      hn::Store(hn::Zero(Floats()), Floats(), to + (k * kTileColumns) + (width / kLanes * kLanes));
    copy_matrix(from.from(0, c), depth, width, to, kTileColumns);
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
