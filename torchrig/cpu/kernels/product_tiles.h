// The products of tiles, whose sums stay in registers.

namespace torchrig::detail::HWY_NAMESPACE {

// A tile takes 12 of AVX2's 16 registers, or 24 of the others' 32.
constexpr int kTileRows = 6;
constexpr int kTileVectors = HWY_TARGET == HWY_AVX2 ? 2 : 4;
constexpr int64_t kTileColumns = int64_t{kTileVectors} * kLanes;
// The floats that a column of a packed strip of kTileRows rows takes.
constexpr int64_t kStripFloats = 8;
constexpr int64_t kLineFloats = 16;
// A packed operand of 384 KiB leaves room for what streams past it in a second-level cache of 512.
constexpr int64_t kPackedFloats = 96 << 10;
// The results that are gathered before they go out, and the rows of `left` that are packed at once.
constexpr int64_t kBatchRows = 16 * kTileRows;

// Spreads the prefetch of a block over tiles. Each takes a stretch of one row, a little at each of
// its steps: in bursts, prefetches stall the processor.
class BlockPrefetch {
 public:
  BlockPrefetch(uintptr_t block, int64_t rows, int64_t columns, int64_t stride, int64_t tiles)
      : next_(block),
        row_(block),
        stride_bytes_(stride * 4),
        rows_left_(rows),
        tiles_a_row_(std::max<int64_t>(tiles / rows, 1)),
        tiles_left_(tiles_a_row_),
        step_bytes_(
            std::min<int64_t>(pieces((columns + kLineFloats) * 4, tiles_a_row_ * rows), 64)) {}

  uintptr_t next() const { return next_; }
  int64_t step_bytes() const { return step_bytes_; }

  HWY_INLINE void end_tile(uintptr_t reached) {
    next_ = reached;
    if (--tiles_left_ > 0) return;
    tiles_left_ = tiles_a_row_;
    if (--rows_left_ > 0) row_ += stride_bytes_;
    next_ = row_;
  }

 private:
  uintptr_t next_;
  uintptr_t row_;
  int64_t stride_bytes_;
  int64_t rows_left_;
  int64_t tiles_a_row_;
  int64_t tiles_left_;
  int64_t step_bytes_;
};

// What a tile does beside its product.
enum class Duty : uint8_t {
  kFetchLeft,   // Prefetches the next rows of `left`.
  kFetchOut,    // Prefetches the next rows of `out`. Its `left` is a packed strip.
  kFetchBlock,  // Prefetches its part of `block`.
  kPackRight,   // The same. Its `right` is not packed, and it packs that on the way.
};

// A product of at most kTileRows by kTileColumns. The rows of `right` and `out` are whole vectors.
struct Tile {
  int64_t depth = 0;
  const float* left = nullptr;
  int64_t left_stride = 1;
  const float* right = nullptr;  // A packed panel, whose rows have kTileColumns.
  float* out = nullptr;
  int64_t out_stride = 0;
  float alpha = 1;
  float beta = 0;

  // For kFetchLeft: the column to start at, and how far to go on for each line that is read.
  int64_t fetch_from = 0;
  int64_t fetch_step = 0;
  // Also for kFetchLeft: a run of memory that is needed later, and how far to go on in it likewise.
  uintptr_t later = 0;
  int64_t later_step = 0;
  // For kFetchBlock and kPackRight.
  BlockPrefetch* block = nullptr;
  int64_t right_stride = kTileColumns;
  float* packed_right = nullptr;
};

template <int Rows, int Vectors>
HWY_INLINE void store_sums(const Vector (&sums)[Rows][Vectors], const Tile& tile) {
  const Floats floats;
  const Vector alpha = hn::Set(floats, tile.alpha);
  const Vector beta = hn::Set(floats, tile.beta);
  float* row = tile.out;
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r, row += tile.out_stride) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      float* const place = row + (v * kLanes);
      const Vector earlier =
          tile.beta == 0 ? hn::Zero(floats) : hn::Mul(beta, hn::LoadU(floats, place));
      hn::StoreU(hn::MulAdd(alpha, sums[r][v], earlier), floats, place);
    }
  }
}

template <Duty Also, int Rows, int Vectors>
HWY_INLINE void multiply_tile(const Tile& tile) {
  const Floats floats;
  Vector sums[Rows][Vectors];
#pragma GCC unroll 24
  for (int i = 0; i < Rows * Vectors; ++i) sums[i / Vectors][i % Vectors] = hn::Zero(floats);

  constexpr bool kFetchesBlock = Also == Duty::kFetchBlock || Also == Duty::kPackRight;
  const int64_t left_stride = Also == Duty::kFetchOut ? 1 : tile.left_stride;
  const int64_t right_stride = Also == Duty::kPackRight ? tile.right_stride : kTileColumns;
  const int64_t fetch_bytes = kFetchesBlock ? tile.block->step_bytes() : 0;
  uintptr_t fetched = kFetchesBlock ? tile.block->next() : 0;
  const float* left = tile.left;
  const float* right = tile.right;
  float* packed = tile.packed_right;
  // Only the compiler may unroll this loop. Written out, or unrolled whole, it makes GCC spill
  // sums, at a third of the speed.
  const auto take_steps = [&](int64_t count) HWY_ATTR __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (; count > 0; --count) {
      if constexpr (kFetchesBlock) prefetch(std::exchange(fetched, fetched + fetch_bytes));
      Vector row[Vectors];
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        row[v] = hn::LoadU(floats, right + (v * kLanes));
        if constexpr (Also == Duty::kPackRight) hn::Store(row[v], floats, packed + (v * kLanes));
      }
#pragma GCC unroll 6
      for (int r = 0; r < Rows; ++r) {
        const Vector factor = hn::Set(floats, left[r * left_stride]);
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) sums[r][v] = hn::MulAdd(factor, row[v], sums[r][v]);
      }
      left += Also == Duty::kFetchOut ? kStripFloats : 1;
      right += right_stride;
      if constexpr (Also == Duty::kPackRight) packed += kTileColumns;
    }
  };

  int64_t steps_left = tile.depth;
  if constexpr (Also == Duty::kFetchOut) {
    // A line of each row at a time, with steps between them.
    constexpr int64_t kLines = kTileColumns / kLineFloats;
    const auto fetch_out = [&](int64_t line) __attribute__((always_inline)) {
#pragma GCC unroll 6
      for (int r = 0; r < Rows; ++r)
        prefetch(address(tile.out, ((kTileRows + r) * tile.out_stride) + (line * kLineFloats)));
    };
#pragma GCC unroll 1
    for (int64_t line = 1; line < kLines; ++line, steps_left -= tile.depth / kLines) {
      fetch_out(line - 1);
      take_steps(tile.depth / kLines);
    }
    fetch_out(kLines - 1);
  }
  if constexpr (Also == Duty::kFetchLeft) {
    int64_t column = tile.fetch_from;
    uintptr_t later = tile.later_step != 0 ? tile.later : address(tile.left, 0);
    for (int64_t lines = tile.depth / kLineFloats; lines > 0; --lines, column += tile.fetch_step) {
#pragma GCC unroll 6
      for (int r = 0; r < Rows; ++r)
        prefetch(address(tile.left, ((kTileRows + r) * left_stride) + column));
      prefetch(std::exchange(later, later + tile.later_step));
      take_steps(kLineFloats);
    }
  }
  take_steps(Also == Duty::kFetchLeft ? tile.depth % kLineFloats : steps_left);
  if constexpr (kFetchesBlock) tile.block->end_tile(fetched);
  store_sums(sums, tile);
}

HWY_INLINE void move_right(Tile& tile, int64_t panels) {
  tile.right += panels * tile.depth * kTileColumns;
  tile.out += panels * kTileColumns;
  tile.later += panels * (tile.depth / kLineFloats) * tile.later_step;
  tile.fetch_from += panels * (tile.depth / kLineFloats) * tile.fetch_step;
}

HWY_INLINE void move_down(Tile& tile, int64_t rows) {
  tile.left += rows * tile.left_stride;
  tile.out += rows * tile.out_stride;
}

template <Duty Also, int Rows, int Vectors>
void multiply_run(const Tile& first, int64_t count) {
  for (Tile tile = first; count > 0; --count) {
    multiply_tile<Also, Rows, Vectors>(tile);
    (Also == Duty::kFetchBlock ? move_down(tile, Rows) : move_right(tile, 1));
  }
}

// A run of tiles of `rows` each: downwards for kFetchBlock, and otherwise to the right.
template <Duty Also, int Vectors = kTileVectors>
void multiply_tiles(const Tile& first, int64_t rows, int64_t count) {
  static constexpr std::array kByRows{
      &multiply_run<Also, 1, Vectors>, &multiply_run<Also, 2, Vectors>,
      &multiply_run<Also, 3, Vectors>, &multiply_run<Also, 4, Vectors>,
      &multiply_run<Also, 5, Vectors>, &multiply_run<Also, 6, Vectors>};
  static_assert(kByRows.size() == kTileRows);
  if (count > 0) kByRows[rows - 1](first, count);
}

template <Duty Also, int MostVectors = kTileVectors>
void multiply_narrow_tile(const Tile& tile, int64_t rows, int64_t vectors) {
  if constexpr (MostVectors > 1) {
    if (vectors < MostVectors)
      return multiply_narrow_tile<Also, MostVectors - 1>(tile, rows, vectors);
  }
  multiply_tiles<Also, MostVectors>(tile, rows, 1);
}

// Multiplies up to kTileRows rows by packed panels of any number of columns.
template <Duty Also>
void multiply_panels(Tile tile, int64_t rows, int64_t columns) {
  multiply_tiles<Also>(tile, rows, columns / kTileColumns);
  const int64_t rest = columns % kTileColumns;
  if (rest == 0) return;
  move_right(tile, columns / kTileColumns);
  if (rest % kLanes == 0) return multiply_narrow_tile<Also>(tile, rows, rest / kLanes);
  // The last vector would reach past the end of `out`'s rows.
  std::array<float, kTileRows * kTileColumns> edge;
  float* const out = std::exchange(tile.out, edge.data());
  const int64_t stride = std::exchange(tile.out_stride, kTileColumns);
  for_vectors(tile.beta != 0 ? rest : 0, [&](int64_t c, auto lanes) HWY_ATTR {
    for (int64_t r = 0; r < rows; ++r)
      Whole::store(lanes.load(out + (r * stride) + c), &edge[(r * kTileColumns) + c]);
  });
  multiply_narrow_tile<Also>(tile, rows, pieces(rest, kLanes));
  for_vectors(rest, [&](int64_t c, auto lanes) HWY_ATTR {
    for (int64_t r = 0; r < rows; ++r)
      lanes.store(Whole::load(&edge[(r * kTileColumns) + c]), out + (r * stride) + c);
  });
}

}  // namespace torchrig::detail::HWY_NAMESPACE
