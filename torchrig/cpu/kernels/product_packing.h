// Copies matrices into the layouts that tiles read, and results back.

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

// The transpose of `from`, whose rows are `from_stride` apart, a vector's worth of them at a time.
// Returns the columns of `to` that are done. The arguments are values, which no store can change.
template <bool Adds, typename Tag>
HWY_INLINE int64_t transpose_columns(Tag tag, const float* from, int64_t from_stride, int64_t rows,
                                     Range columns, float* to, int64_t stride, float beta) {
  constexpr int64_t kWidth = hn::MaxLanes(Tag());
  int64_t c = columns.begin;
  for (; c + kWidth <= columns.end; c += kWidth) {
    for (int64_t r = 0; r < rows; r += 4) {
      float* const first = to + (r * stride) + c;
      transpose_block(tag, from + (c * from_stride) + r, from_stride,
                      [=](int i, auto row) HWY_ATTR {
                        float* const place = first + (i * stride);
                        if constexpr (Adds)
                          row = hn::MulAdd(hn::Set(tag, beta), hn::LoadU(tag, place), row);
                        hn::StoreU(row, tag, place);
                      });
    }
  }
  return c;
}

template <bool Adds>
HWY_NOINLINE void copy_or_add(const MatrixView from, int64_t rows, int64_t columns, float* to,
                              int64_t stride, float beta) {
  int64_t done_rows = 0;
  int64_t done_columns = 0;
  if (from.column_stride == 1) {
    done_rows = rows;
    done_columns = columns / kLanes * kLanes;
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t c = 0; c < done_columns; c += kLanes) {
        float* const place = to + (r * stride) + c;
        const Vector values = Whole::load(from.from(r, 0).data + c);
        Whole::store(Adds ? hn::MulAdd(splat(beta), Whole::load(place), values) : values, place);
      }
    }
  } else if (from.row_stride == 1) {
    done_rows = rows / 4 * 4;
    const auto take = [=](auto tag, int64_t first) HWY_ATTR __attribute__((always_inline)) {
      return transpose_columns<Adds>(tag, from.data, from.column_stride, done_rows,
                                     {first, columns}, to, stride, beta);
    };
    done_columns = take(Quad(), take(hn::CappedTag<float, 8>(), take(Floats(), 0)));
  }
  const auto put = [=](int64_t r, int64_t c) HWY_ATTR {
    const hn::FixedTag<float, 1> one;
    float* const place = to + (r * stride) + c;
    auto value = hn::LoadU(one, from.from(r, c).data);
    if constexpr (Adds) value = hn::MulAdd(hn::Set(one, beta), hn::LoadU(one, place), value);
    hn::StoreU(value, one, place);
  };
  for (int64_t c = done_columns; c < columns; ++c) {
    for (int64_t r = 0; r < done_rows; ++r) put(r, c);
  }
  for (int64_t r = done_rows; r < rows; ++r) {
    for (int64_t c = 0; c < columns; ++c) put(r, c);
  }
}

// to = from + beta * to, where the columns of `to` are adjacent. With a beta of 0, it is not read.
HWY_INLINE void copy_matrix(MatrixView from, int64_t rows, int64_t columns, float* to,
                            int64_t stride, float beta = 0) {
  (beta != 0 ? copy_or_add<true> : copy_or_add<false>)(from, rows, columns, to, stride, beta);
}

// How far ahead of its copy a row is prefetched.
constexpr int64_t kRowsAhead = 4;

// Lays a matrix out as panels of kTileColumns, one after the other. Zeros fill the last vector up.
inline void pack_panels(MatrixView from, int64_t depth, int64_t columns, float* to) {
  // Memory delivers long runs fastest, so whole panels are filled a row of `from` at a time.
  const int64_t whole = from.column_stride == 1 ? columns / kTileColumns * kTileColumns : 0;
  for (int64_t k = 0; k < depth; ++k) {
    const float* const row = from.from(k, 0).data;
    for (int64_t c = 0; c < whole; c += kTileColumns) {
#pragma GCC unroll 4
      for (int64_t v = 0; v < kTileColumns; v += kLanes) {
        if (v % kLineFloats == 0) prefetch(address(row, (kRowsAhead * from.row_stride) + c + v));
        Whole::store(Whole::load(row + c + v), to + (c * depth) + (k * kTileColumns) + v);
      }
    }
  }
  to += whole * depth;
  for (int64_t c = whole; c < columns; c += kTileColumns, to += depth * kTileColumns) {
    const int64_t width = std::min(kTileColumns, columns - c);
    for (int64_t k = 0; k < depth && width % kLanes != 0; ++k)
      hn::Store(hn::Zero(Floats()), Floats(), to + (k * kTileColumns) + (width / kLanes * kLanes));
    copy_matrix(from.from(0, c), depth, width, to, kTileColumns);
  }
}

// Lays `rows` rows out as strips of kTileRows, each by columns. It may read up to `readable` rows.
inline void pack_strips(MatrixView from, int64_t rows, int64_t depth, int64_t readable, float* to) {
  // Likewise, where the columns are adjacent.
  const int64_t whole = from.row_stride == 1 ? std::min(rows, readable - kStripFloats + 1) : 0;
  for (int64_t k = 0; k < depth && whole > 0; ++k) {
    const float* const column = from.from(0, k).data;
    for (int64_t r = 0; r < whole; r += kLineFloats)
      prefetch(address(column, (2 * kRowsAhead * from.column_stride) + r));
    float* place = to + (k * kStripFloats);
    for (int64_t r = 0; r < whole; r += kTileRows, place += depth * kStripFloats)
      std::memcpy(place, column + r, kStripFloats * sizeof(float));
  }
  for (int64_t r = padded(std::max<int64_t>(whole, 0), kTileRows); r < rows; r += kTileRows) {
    copy_matrix(from.from(r, 0).transposed(), depth, std::min(kStripFloats, readable - r),
                to + (r / kTileRows * depth * kStripFloats), kStripFloats);
  }
}

}  // namespace torchrig::detail::HWY_NAMESPACE
