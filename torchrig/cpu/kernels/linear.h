// Linear layers, and convolutions as linear layers on their windows.
//
// Note [Weights in place]
// A tile takes one operand where it is, number by number, and the other from packed panels. So
// either the weights or the inputs are packed, whichever moves fewer floats, and no weight needs a
// second form. In a linear layer both ways add the terms in the same order, so it has the same bits
// when it is joined with others.

namespace torchrig::detail::HWY_NAMESPACE {

constexpr int64_t kMostDepth = 768;
// Up to here the rows would fill too little of a vector, and dot products are faster.
constexpr int64_t kMostDotRows = 5;

// The rows that a layer multiplies: those of a matrix, or windows.
struct RowSource {
  int64_t taps() const { return windows != nullptr ? windows->taps() : 1; }
  int64_t depth_step() const {
    return even_piece(rows.depth / taps(), std::max<int64_t>(kMostDepth / taps(), 1),
                      taps() == 1 ? kLineFloats : 1) *
           taps();
  }

  InputRows rows;
  const Windows* windows = nullptr;
  bool is_image = false;
};

// It may write up to a vector past the end.
HWY_INLINE void copy_run(const float* from, int64_t count, float* to) {
  for_vectors(count,
              [=](int64_t i, auto lanes) HWY_ATTR { Whole::store(lanes.load(from + i), to + i); });
}

HWY_INLINE void zero_run(int64_t count, float* to) {
  for (int64_t i = 0; i < count; i += kLanes) Whole::store(splat(0), to + i);
}

// Copies some channels of each window into a row, by tap and then by channel.
inline void gather_windows(const Windows w, Range rows, Range channels, float* to) {
  const bool joins_taps = channels.size() == w.channels && w.x.dilation == 1;
  const int64_t run = w.x.taps * channels.size();
  const int64_t row_floats = w.x.input * w.channels;
  int64_t x = rows.begin % w.x.output;
  int64_t y = rows.begin / w.x.output % w.y.output;
  int64_t image = rows.begin / w.x.output / w.y.output;
  for (int64_t r = rows.begin; r < rows.end; ++r) {
    const bool is_inside = w.x.has(w.x.place(x, 0)) && w.x.has(w.x.place(x, w.x.taps - 1));
    // With a row of the image below it, a run may be read in whole vectors.
    const bool is_quick = joins_taps && is_inside && row_floats >= kLanes &&
                          w.y.has(w.y.place(y, 0)) && w.y.has(w.y.place(y, w.y.taps - 1) + 1);
    if (is_quick) {
      const float* from = w.pixel(image, w.y.place(y, 0), w.x.place(x, 0));
      for (int64_t i = 0; i < w.y.taps; ++i, to += run, from += w.y.dilation * row_floats) {
        for (int64_t k = 0; k < run; k += kLanes) Whole::store(Whole::load(from + k), to + k);
      }
    }
    for (int64_t i = 0; i < w.y.taps && !is_quick; ++i, to += run) {
      const int64_t row = w.y.place(y, i);
      for (int64_t j = 0; j < w.x.taps; ++j) {
        float* const place = to + (j * channels.size());
        if (w.y.has(row) && w.x.has(w.x.place(x, j))) {
          copy_run(w.pixel(image, row, w.x.place(x, j)) + channels.begin, channels.size(), place);
        } else {
          zero_run(channels.size(), place);
        }
      }
    }
    if (++x < w.x.output) continue;
    x = 0;
    if (++y < w.y.output) continue;
    y = 0;
    ++image;
  }
}

inline MatrixView input_block(const RowSource& source, Range rows, Range depth, float* staging) {
  if (source.windows == nullptr)
    return MatrixView{source.rows.data, source.rows.stride, 1}.from(rows.begin, depth.begin);
  gather_windows(*source.windows, rows, {depth.begin / source.taps(), depth.end / source.taps()},
                 staging);
  return {staging, depth.size(), 1};
}

HWY_INLINE MatrixView weight_block(const Projection& p, Range rows, Range depth, float* staging) {
  if (p.type == Projection::Type::kFloat) {
    return MatrixView{static_cast<const float*>(p.weights), p.row_stride, p.depth_stride}.from(
        rows.begin, depth.begin);
  }
  const hn::Rebind<hwy::bfloat16_t, Floats> halves;
  const int64_t count = depth.size();
  for (int64_t r = 0; r < rows.size(); ++r) {
    const auto* const from = static_cast<const hwy::bfloat16_t*>(p.weights) +
                             ((rows.begin + r) * p.row_stride) + depth.begin;
    const int64_t next_block = rows.size() * p.row_stride;
    float* const to = staging + (r * count);
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) {
      prefetch(address(from, next_block + i));
      Whole::store(hn::PromoteTo(Floats(), hn::LoadU(halves, from + i)), to + i);
    }
    for (; i < count; ++i) to[i] = hwy::F32FromBF16(from[i]);
  }
  return {staging, count, 1};
}

// Packs up to kTileColumns rows as one panel. Their depth is by `outer` and then by an inner index,
// and the panel's is the other way round: weights are by channel and tap, and windows the reverse.
inline void pack_panel(MatrixView from, int64_t rows, int64_t depth, int64_t outer, float* to,
                       float* staging) {
  const int64_t inner = depth / outer;
  if (outer == 1 || inner == 1) return pack_panels(from.transposed(), depth, rows, to);
  pack_panels(from.transposed(), depth, rows, staging);
  for (int64_t i = 0; i < outer; ++i) {
    for (int64_t j = 0; j < inner; ++j, staging += kTileColumns)
      copy_run(staging, kTileColumns, to + (((j * outer) + i) * kTileColumns));
  }
}

// One thread's part of the layers.
class LinearBlock {
 public:
  LinearBlock(const RowSource& source, Range rows, Portion columns)
      : source_(source),
        rows_(rows),
        columns_(columns),
        depth_step_(source.depth_step()),
        scratch_(kPackedSize + kSumsSize + (2 * kStagingSize)) {}

  void run(std::span<const Projection> projections) {
    int64_t columns = 0;
    for (const Projection& p : projections) columns += columns_of(p).size();
    const int64_t depth = source_.rows.depth;
    const bool are_by_rows =
        std::ranges::all_of(projections, [](const Projection& p) { return p.depth_stride == 1; });
    if (are_by_rows && source_.rows.count <= kMostDotRows && source_.windows == nullptr) {
      for (const Projection& p : projections) take_dot_products(p);
    } else if (are_by_rows && packs_inputs(rows_.size(), columns, depth)) {
      multiply_packed_inputs(projections);
    } else {
      for (const Projection& p : projections) multiply_packed_weights(p);
    }
  }

 private:
  static constexpr int64_t kMostPackedRows = 128;
  static constexpr int64_t kPackedSize = kMostWindowTaps * kMostPackedRows;
  static constexpr int64_t kSumsSize = kBatchRows * kMostPackedRows;
  static constexpr int64_t kStagingSize = (kMostWindowTaps + 1) * kTileColumns;

  // In floats that are moved. Packed inputs give a transposed result, and leave lanes empty.
  bool packs_inputs(int64_t rows, int64_t columns, int64_t depth) const {
    const int64_t empty_lanes = odd_rows(rows) > 0 ? 0 : padded(rows, kLanes) - rows;
    return (rows * (depth + columns)) + (empty_lanes * depth * columns / kLanes) < depth * columns;
  }

  // Past the whole vectors, a few rows of an image take dot products.
  int64_t odd_rows(int64_t rows) const {
    return source_.is_image && rows % kLanes <= 2 ? rows % kLanes : 0;
  }

  Range columns_of(const Projection& p) const { return columns_.of(p.output.columns, kLineFloats); }
  Range depth_from(int64_t k) const { return {k, std::min(k + depth_step_, source_.rows.depth)}; }
  float* packed() const { return scratch_.data(); }
  float* sums() const { return packed() + kPackedSize; }
  float* staging(int index) const { return sums() + kSumsSize + (index * kStagingSize); }

  template <int Rows>
  static void dot_tile(MatrixView x, MatrixView w, int64_t columns, int64_t depth, float* out,
                       int64_t stride) {
    Vector sums[Rows][4];
    const float* weights[4];
#pragma GCC unroll 12
    for (int i = 0; i < 4 * Rows; ++i) sums[i / 4][i % 4] = splat(0);
#pragma GCC unroll 4
    for (int c = 0; c < 4; ++c) weights[c] = w.from(std::min<int64_t>(c, columns - 1), 0).data;
    for_vectors(depth, [&](int64_t k, auto lanes) HWY_ATTR __attribute__((always_inline)) {
      Vector inputs[Rows];
#pragma GCC unroll 3
      for (int r = 0; r < Rows; ++r) inputs[r] = lanes.load(x.data + (r * x.row_stride) + k);
#pragma GCC unroll 4
      for (int c = 0; c < 4; ++c) {
        prefetch(address(weights[c], (4 * w.row_stride) + k));
        const Vector weight = lanes.load(weights[c] + k);
#pragma GCC unroll 3
        for (int r = 0; r < Rows; ++r) sums[r][c] = hn::MulAdd(weight, inputs[r], sums[r][c]);
      }
    });
#pragma GCC unroll 3
    for (int r = 0; r < Rows; ++r) {
      hn::StoreN(sums_of_four(sums[r][0], sums[r][1], sums[r][2], sums[r][3]), Quad(),
                 out + (r * stride), columns);
    }
  }

  static void dot_strip(const float* x, MatrixView w, int64_t count, int64_t depth, float* out,
                        int64_t stride) {
    Vector sums[kTileRows];
    const float* weights[kTileRows];
#pragma GCC unroll 6
    for (int c = 0; c < kTileRows; ++c) {
      sums[c] = splat(0);
      weights[c] = w.from(std::min<int64_t>(c, count - 1), 0).data;
    }
    for_vectors(depth, [&](int64_t k, auto lanes) HWY_ATTR __attribute__((always_inline)) {
#pragma GCC unroll 6
      for (int c = 0; c < kTileRows; ++c)
        sums[c] = hn::MulAdd(lanes.load(weights[c] + k), lanes.load(x + k), sums[c]);
    });
#pragma GCC unroll 6
    for (int c = 0; c < kTileRows; ++c) {
      if (c < count) out[c * stride] = hn::ReduceSum(Floats(), sums[c]);
    }
  }

  void take_dot_products(const Projection& p) const {
    static constexpr std::array kByRows{&dot_tile<1>, &dot_tile<2>, &dot_tile<3>};
    const Range columns = columns_of(p);
    const Range depth{0, source_.rows.depth};
    const Scratch widened(p.type == Projection::Type::kFloat ? 0 : 4 * depth.end);
    const MatrixView x{source_.rows.data, source_.rows.stride, 1};
    for (int64_t c = columns.begin; c < columns.end; c += 4) {
      const Range four{c, std::min(c + 4, columns.end)};
      const MatrixView w = weight_block(p, four, depth, widened.data());
      for (int64_t r = rows_.begin; r < rows_.end; r += 3) {
        kByRows[std::min<int64_t>(3, rows_.end - r) - 1](x.from(r, 0), w, four.size(), depth.end,
                                                         p.output.data + (r * p.output.columns) + c,
                                                         p.output.columns);
      }
    }
    finish_rows(p.output, rows_, columns);
  }

  void multiply_packed_inputs(std::span<const Projection> projections) const {
    const int64_t row_step = even_piece(rows_.size(), kMostPackedRows, kTileColumns);
    for (int64_t first = rows_.begin; first < rows_.end; first += row_step) {
      const Range rows{first, std::min(first + row_step, rows_.end)};
      for (int64_t k = 0; k < source_.rows.depth; k += depth_step_) {
        const Range depth = depth_from(k);
        for (int64_t r = rows.begin; r < rows.end; r += kTileColumns) {
          const Range panel{r, std::min(r + kTileColumns, rows.end)};
          pack_panel(input_block(source_, panel, depth, staging(0)), panel.size(), depth.size(),
                     source_.taps(), packed() + ((r - first) * depth.size()), staging(1));
        }
        for (int64_t i = 0, odd = odd_rows(rows.size()); i < odd; ++i) {
          const int64_t r = rows.size() - odd + i;
          const float* const lane =
              packed() + (r / kTileColumns * kTileColumns * depth.size()) + (r % kTileColumns);
          copy_matrix({lane, 0, kTileColumns}, 1, depth.size(), staging(1) + (i * depth.size()), 0);
        }
        for (const Projection& p : projections) {
          const Range columns = columns_of(p);
          for (int64_t c = columns.begin; c < columns.end; c += kBatchRows)
            stream_weights(p, rows, {c, std::min(c + kBatchRows, columns.end)}, depth);
        }
      }
    }
  }

  void stream_weights(const Projection& p, Range rows, Range columns, Range depth) const {
    const int64_t odd = odd_rows(rows.size());
    const int64_t lanes = padded(rows.size(), kLanes);
    const int64_t multiplied = odd > 0 ? lanes - kLanes : lanes;
    const int64_t fetch_step =
        pieces(kLineFloats, std::max<int64_t>(pieces(multiplied, kTileColumns), 1));
    for (int64_t c = columns.begin; c < columns.end; c += kTileRows) {
      const Range strip{c, std::min(c + kTileRows, columns.end)};
      const MatrixView w = weight_block(p, strip, depth, staging(0));
      float* const out = sums() + ((c - columns.begin) * lanes);
      multiply_panels<Duty::kFetchLeft>({.depth = depth.size(),
                                         .left = w.data,
                                         .left_stride = w.row_stride,
                                         .right = packed(),
                                         .out = out,
                                         .out_stride = lanes,
                                         .fetch_step = fetch_step},
                                        strip.size(), multiplied);
      for (int64_t i = 0; i < odd; ++i)
        dot_strip(staging(1) + (i * depth.size()), w, strip.size(), depth.size(),
                  out + multiplied + i, lanes);
    }
    write_transposed(sums(), lanes, p.output, rows, columns, depth.begin > 0,
                     depth.end == source_.rows.depth);
  }

  void multiply_packed_weights(const Projection& p) const {
    const Range all = columns_of(p);
    if (all.size() == 0) return;
    const int64_t most_columns = kPackedFloats / 2 / depth_step_ / kTileColumns * kTileColumns;
    const int64_t column_step =
        even_piece(all.size(), std::max(most_columns, kTileColumns), kTileColumns);
    for (int64_t first = all.begin; first < all.end; first += column_step) {
      const Range columns{first, std::min(first + column_step, all.end)};
      for (int64_t k = 0; k < source_.rows.depth; k += depth_step_) {
        const Range depth = depth_from(k);
        for (int64_t c = columns.begin; c < columns.end; c += kTileColumns) {
          const Range panel{c, std::min(c + kTileColumns, columns.end)};
          pack_panel(weight_block(p, panel, depth, staging(0)), panel.size(), depth.size(),
                     depth.size() / source_.taps(), packed() + ((c - first) * depth.size()),
                     staging(1));
        }
        // This block's share of the weights of the next columns.
        const int64_t next_columns = p.type == Projection::Type::kFloat && p.depth_stride == 1
                                         ? std::min(column_step, all.end - columns.end)
                                         : 0;
        stream_inputs(p.output, columns, depth,
                      address(static_cast<const float*>(p.weights),
                              (columns.end * p.row_stride) + (k * next_columns)),
                      next_columns * depth.size() * 4);
      }
    }
  }

  void stream_inputs(const Output& output, Range columns, Range depth, uintptr_t later,
                     int64_t later_bytes) const {
    const int64_t lines_a_strip =
        pieces(columns.size(), kTileColumns) * (depth.size() / kLineFloats);
    const int64_t later_step = std::min<int64_t>(
        pieces(later_bytes, std::max<int64_t>(lines_a_strip, 1) * pieces(rows_.size(), kTileRows)),
        64);
    // Narrow rows are finished several tiles at a time.
    const int64_t batch =
        kTileRows * std::clamp<int64_t>(256 / std::max(columns.size(), depth.size()), 1, 8);
    const int64_t fetch_step = pieces(kLineFloats, pieces(columns.size(), kTileColumns));
    Tile tile{.depth = depth.size(),
              .right = packed(),
              .out_stride = output.columns,
              .beta = depth.begin > 0 ? 1.0F : 0.0F,
              .fetch_step = fetch_step,
              .later = later,
              .later_step = later_step};
    for (int64_t first = rows_.begin; first < rows_.end; first += batch) {
      const Range rows{first, std::min(first + batch, rows_.end)};
      const MatrixView x = input_block(source_, rows, depth, staging(0));
      tile.left = x.data;
      tile.left_stride = x.row_stride;
      tile.out = output.data + (first * output.columns) + columns.begin;
      for (int64_t r = rows.begin; r < rows.end; r += kTileRows) {
        multiply_panels<Duty::kFetchLeft>(tile, std::min<int64_t>(kTileRows, rows.end - r),
                                          columns.size());
        move_down(tile, kTileRows);
        tile.later += lines_a_strip * later_step;
      }
      if (depth.end == source_.rows.depth) finish_rows(output, rows, columns);
    }
  }

  const RowSource& source_;
  Range rows_;
  Portion columns_;
  int64_t depth_step_;
  Scratch scratch_;
};

inline void multiply_rows(const RowSource& source, std::span<const Projection> projections) {
  int64_t columns = 0;
  for (const Projection& p : projections) columns += p.output.columns;
  const int64_t rows = source.rows.count;
  // With few rows, the time goes into fetching the weights.
  const int64_t terms = std::max<int64_t>(rows, 4) * columns * (source.rows.depth + kElementTerms);
  // A thread that takes rows finds its inputs in its own cache.
  in_parallel(terms, 4 * rows, columns, [&](Portion down, Portion across) HWY_ATTR {
    if (const Range own = down.of(rows, rows >= 128 ? 1 : kLanes); own.size() > 0)
      LinearBlock(source, own, across).run(projections);
  });
}

// Few rows on weights that are stored by depth, as in GPT-2.
inline void multiply_by_columns(const InputRows& input, const Projection& p) {
  const Output& output = p.output;
  in_parallel(std::max<int64_t>(input.count, 4) * output.columns * input.depth,
              [&](Portion portion) HWY_ATTR {
                const Range columns = portion.of(output.columns, kTileColumns);
                if (columns.size() == 0) return;
                run_product({.rows = input.count,
                             .columns = columns.size(),
                             .depth = input.depth,
                             .left = {input.data, input.stride, 1},
                             .right = {static_cast<const float*>(p.weights) + columns.begin,
                                       p.depth_stride, 1},
                             .out = output.data + columns.begin,
                             .out_stride = output.columns,
                             .streamed = Streamed::kRightByRows});
                finish_rows(output, {0, input.count}, columns);
              });
}

inline void linear(const InputRows& input, std::span<const Projection> projections) {
  if (projections.size() == 1 && projections[0].depth_stride != 1 && input.count <= kMostRowsByRows)
    return multiply_by_columns(input, projections[0]);
  multiply_rows({input}, projections);
}

inline void convolve_directly(const Windows& input, const float* weights, const Output& output) {
  const int64_t depth = input.channels * input.taps();
  const auto is_identity = [](const WindowAxis& axis) {
    return axis.taps == 1 && axis.stride == 1 && axis.padding == 0;
  };
  const Projection projection{.weights = weights, .row_stride = depth, .output = output};
  multiply_rows({{input.data, input.count(), depth, depth},
                 is_identity(input.y) && is_identity(input.x) ? nullptr : &input,
                 true},
                {&projection, 1});
}

}  // namespace torchrig::detail::HWY_NAMESPACE
