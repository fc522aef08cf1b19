// 3 by 3 convolutions by Winograd's method F(4x4, 3x3), which needs 36 multiplications for 144.
//
// The weights are transformed in the cache, just before each use. That costs less than reading a
// transformed copy from memory, which would be four times their size.

namespace torchrig::detail::HWY_NAMESPACE {

// The polynomials are taken at 0, +-kNear, +-kFar and infinity. These round less than 1 and 2.
constexpr float kNear = 0.625F;
constexpr float kFar = 1.5F;
constexpr float kNear2 = kNear * kNear;
constexpr float kFar2 = kFar * kFar;
constexpr int kPoints = 36;

// Each of the three transforms works on one line, and calls `put(index, vector)` with its results.
template <typename Put>
HWY_INLINE void transform_input(Vector d0, Vector d1, Vector d2, Vector d3, Vector d4, Vector d5,
                                const Put& put) {
  const Vector product = splat(kNear2 * kFar2);
  const Vector sum = splat(kNear2 + kFar2);
  put(0, hn::MulAdd(product, d0, hn::NegMulAdd(sum, d2, d4)));
  put(5, hn::MulAdd(product, d1, hn::NegMulAdd(sum, d3, d5)));
  Vector even = hn::NegMulAdd(splat(kFar2), d2, d4);
  Vector odd = hn::NegMulAdd(splat(kFar2), d1, d3);
  put(1, hn::MulAdd(splat(kNear), odd, even));
  put(2, hn::NegMulAdd(splat(kNear), odd, even));
  even = hn::NegMulAdd(splat(kNear2), d2, d4);
  odd = hn::NegMulAdd(splat(kNear2), d1, d3);
  put(3, hn::MulAdd(splat(kFar), odd, even));
  put(4, hn::NegMulAdd(splat(kFar), odd, even));
}

// The denominators of the interpolation are left to transform_output(), which runs less often.
template <typename Put>
HWY_INLINE void transform_weight(Vector g0, Vector g1, Vector g2, const Put& put) {
  const Vector near = hn::MulAdd(splat(kNear2), g2, g0);
  const Vector far = hn::MulAdd(splat(kFar2), g2, g0);
  put(0, g0);
  put(1, hn::MulAdd(splat(kNear), g1, near));
  put(2, hn::NegMulAdd(splat(kNear), g1, near));
  put(3, hn::MulAdd(splat(kFar), g1, far));
  put(4, hn::NegMulAdd(splat(kFar), g1, far));
  put(5, g2);
}

template <typename Get, typename Put>
HWY_INLINE void transform_output(const Get& get, const Put& put) {
  constexpr double kA = 1 / (2.0 * kNear2 * (kNear2 - kFar2));
  constexpr double kB = 1 / (2.0 * kFar2 * (kFar2 - kNear2));
  const auto mix = [](double a, Vector x, double b, Vector y, Vector rest) HWY_ATTR {
    return hn::MulAdd(splat(static_cast<float>(a)), x,
                      hn::MulAdd(splat(static_cast<float>(b)), y, rest));
  };
  const Vector near_sum = hn::Add(get(1), get(2));
  const Vector near_gap = hn::Sub(get(1), get(2));
  const Vector far_sum = hn::Add(get(3), get(4));
  const Vector far_gap = hn::Sub(get(3), get(4));
  put(0, mix(kA, near_sum, kB, far_sum, hn::Mul(splat(1 / (kNear2 * kFar2)), get(0))));
  put(1, mix(kA * kNear, near_gap, kB * kFar, far_gap, splat(0)));
  put(2, mix(kA * kNear2, near_sum, kB * kFar2, far_sum, splat(0)));
  put(3, mix(kA * kNear2 * kNear, near_gap, kB * kFar2 * kFar, far_gap, get(5)));
}

// Some tiles of 4 by 4 outputs, on one thread. For each of the 36 points there is a product of the
// tiles' inputs with one panel of weights, which is taken a chunk of channels at a time.
class WinogradBlock {
 public:
  static constexpr int64_t kChunk = kTileColumns > 16 ? 32 : 64;

  static int64_t most_tiles(int64_t channels) {
    return std::clamp<int64_t>((1 << 20) / kPoints / channels, 24, kTileColumns > 16 ? 54 : 102);
  }
  static int64_t tiles_an_image(const Windows& w) {
    return pieces(w.y.output, 4) * pieces(w.x.output, 4);
  }

  // It flags the images that have a result that is not finite.
  WinogradBlock(const Windows& input, Range tiles, std::atomic<bool>* flags)
      : w_(input),
        tiles_(tiles),
        flags_(flags),
        input_step_((tiles.size() * kChunk) + kLineFloats),
        sum_step_((tiles.size() * kTileColumns) + kLineFloats),
        inputs_(pieces(input.channels, kChunk) * kPoints * input_step_),
        sums_(kPoints * sum_step_),
        weights_((kPoints * kWeightStep) + (9 * kStaged * kTileColumns)),
        zeros_(input.channels + kLanes) {
    zero_run(input.channels, zeros_.data());
    for (int64_t t = 0; t < tiles.size(); ++t) take_input(t);
  }

  void run(const float* weights, const Output& output, Range all) const {
    const int64_t row = 9 * w_.channels;
    for (int64_t first = all.begin; first < all.end; first += kTileColumns) {
      const Range columns{first, std::min(first + kTileColumns, all.end)};
      for (int64_t c = 0; c < w_.channels; c += kChunk) {
        const int64_t depth = std::min(kChunk, w_.channels - c);
        take_weights({weights + (first * row) + (9 * c), row, 1}, columns.size(), depth);
        const int64_t next = c + depth < w_.channels ? 9 * (c + depth) : kTileColumns * row;
        multiply(c, depth, padded(columns.size(), kLanes), address(weights, (first * row) + next));
      }
      for (int64_t t = 0; t < tiles_.size(); ++t) give_output(t, output, columns);
    }
  }

 private:
  // The steps between points have a line to spare, so that they fall on other sets of the cache.
  static constexpr int64_t kWeightStep = (kChunk * kTileColumns) + kLineFloats;
  static constexpr int64_t kStaged = 16;

  struct Corner {
    int64_t image;
    int64_t y;
    int64_t x;
  };

  Corner corner_of(int64_t t) const {
    const int64_t across = pieces(w_.x.output, 4);
    const int64_t within = (tiles_.begin + t) % tiles_an_image(w_);
    return {(tiles_.begin + t) / tiles_an_image(w_), within / across * 4, within % across * 4};
  }

  void take_input(int64_t t) const {
    const auto [image, top, left] = corner_of(t);
    const float* pixels[6][6];
    for (int i = 0; i < kPoints; ++i) {
      const int64_t y = w_.y.place(top, i / 6);
      const int64_t x = w_.x.place(left, i % 6);
      pixels[i / 6][i % 6] = w_.y.has(y) && w_.x.has(x) ? w_.pixel(image, y, x) : zeros_.data();
    }
    const int64_t step = input_step_;
    float* const tile = inputs_.data() + (t * kChunk);
    for_vectors(w_.channels, [&](int64_t c, auto lanes) HWY_ATTR {
      Vector half[6][6];
      for (int j = 0; j < 6; ++j) {
        const auto d = [&](int i) HWY_ATTR { return lanes.load(pixels[i][j] + c); };
        transform_input(d(0), d(1), d(2), d(3), d(4), d(5),
                        [&](int i, Vector v) HWY_ATTR { half[i][j] = v; });
      }
      float* to = tile + (c / kChunk * kPoints * step) + (c % kChunk);
      for (const auto& d : half) {
        transform_input(d[0], d[1], d[2], d[3], d[4], d[5],
                        [&](int j, Vector v) HWY_ATTR { Whole::store(v, to + (j * step)); });
        to += 6 * step;
      }
    });
  }

  void take_weights(MatrixView from, int64_t columns, int64_t depth) const {
    float* const points = weights_.data();
    float* const staged = points + (kPoints * kWeightStep);
    for (int64_t first = 0; first < depth; first += kStaged) {
      const int64_t channels = std::min(kStaged, depth - first);
      pack_panels(from.from(0, 9 * first).transposed(), 9 * channels, columns, staged);
      for (int64_t c = 0; c < channels; ++c) {
        for (int64_t lane = 0; lane < columns; lane += kLanes) {
          const float* const taps = staged + (9 * c * kTileColumns) + lane;
          float* const to = points + ((first + c) * kTileColumns) + lane;
          const auto g = [&](int i) HWY_ATTR { return Whole::load(taps + (i * kTileColumns)); };
          Vector half[6][3];
#pragma GCC unroll 3
          for (int j = 0; j < 3; ++j)
            transform_weight(g(j), g(3 + j), g(6 + j),
                             [&](int i, Vector v) HWY_ATTR { half[i][j] = v; });
#pragma GCC unroll 6
          for (int i = 0; i < 6; ++i) {
            transform_weight(half[i][0], half[i][1], half[i][2], [&](int j, Vector v) HWY_ATTR {
              Whole::store(v, to + (((6 * i) + j) * kWeightStep));
            });
          }
        }
      }
    }
  }

  // Each point also fetches its 36th of the next weights.
  void multiply(int64_t channel, int64_t depth, int64_t columns, uintptr_t next_weights) const {
    const float* const inputs = inputs_.data() + (channel / kChunk * kPoints * input_step_);
    const int64_t count = tiles_.size();
    const int64_t strips = pieces(count, kTileRows);
    for (int point = 0; point < kPoints; ++point) {
      for (int64_t row = 0; row < kTileColumns; ++row)
        prefetch(next_weights + (sizeof(float) * ((row * 9 * w_.channels) + (point * kChunk / 4))));
      // Strips of nearly equal heights, since a low one cannot keep the processor busy.
      for (int64_t t = 0, left = strips; left > 0; --left) {
        const int64_t height = count - t >= left * kTileRows ? kTileRows : pieces(count - t, left);
        multiply_panels<Duty::kFetchLeft>(
            {.depth = depth,
             .left = inputs + (point * input_step_) + (t * kChunk),
             .left_stride = kChunk,
             .right = weights_.data() + (point * kWeightStep),
             .out = sums_.data() + (point * sum_step_) + (t * kTileColumns),
             .out_stride = kTileColumns,
             .beta = channel > 0 ? 1.0F : 0.0F,
             .fetch_step = kLineFloats},
            height, columns);
        t += height;
      }
    }
  }

  void give_output(int64_t t, const Output& output, Range columns) const {
    const Corner corner = corner_of(t);
    const int64_t height = std::min<int64_t>(4, w_.y.output - corner.y);
    const int64_t width = std::min<int64_t>(4, w_.x.output - corner.x);
    const int64_t first = (((corner.image * w_.y.output) + corner.y) * w_.x.output) + corner.x;
    const int64_t step = sum_step_;
    const int64_t stride = output.columns;
    Vector total = splat(0);
    for_vectors(columns.size(), [&](int64_t c, auto lanes) HWY_ATTR {
      const float* const from = sums_.data() + (t * kTileColumns) + c;
      Vector half[4][6];
      for (int j = 0; j < 6; ++j) {
        transform_output([&](int i) HWY_ATTR { return Whole::load(from + (((6 * i) + j) * step)); },
                         [&](int i, Vector v) HWY_ATTR { half[i][j] = v; });
      }
      for (int64_t i = 0; i < height; ++i) {
        float* const to = output.data + ((first + (i * w_.x.output)) * stride) + columns.begin + c;
        transform_output([&](int j) HWY_ATTR { return half[i][j]; },
                         [&](int j, Vector v) HWY_ATTR {
                           if (j >= width) return;
                           total = hn::Add(total, v);
                           lanes.store(v, to + (j * stride));
                         });
      }
    });
    if (!hn::AllTrue(Floats(), hn::IsFinite(total))) flags_[corner.image] = true;
    for (int64_t i = 0, row = first; i < height; ++i, row += w_.x.output)
      finish_rows(output, {row, row + width}, columns);
  }

  const Windows w_;
  Range tiles_;
  std::atomic<bool>* flags_;
  int64_t input_step_;
  int64_t sum_step_;
  Scratch inputs_;
  Scratch sums_;
  Scratch weights_;
  Scratch zeros_;
};

// In multiply-adds for each pair of channels. A transform takes about as long as 250 of them.
inline bool winograd_gains(const Windows& w, int64_t outputs) {
  const auto is_plain = [](const WindowAxis& axis) {
    return axis.taps == 3 && axis.stride == 1 && axis.dilation == 1;
  };
  const int64_t tiles = w.images * WinogradBlock::tiles_an_image(w);
  return is_plain(w.y) && is_plain(w.x) && w.channels >= 16 &&
         250 + (tiles * (kPoints + (250 / outputs) + (250 / w.channels))) < 9 * w.count();
}

inline void convolution(const Windows& input, const float* weights, const Output& output) {
  if (!winograd_gains(input, output.columns)) return convolve_directly(input, weights, output);
  const int64_t tiles = input.images * WinogradBlock::tiles_an_image(input);
  std::vector<std::atomic<bool>> has_overflowed(input.images);
  in_parallel(tiles * kPoints * input.channels * output.columns, tiles, output.columns,
              [&](Portion down, Portion across) HWY_ATTR {
                const Range own = down.of(tiles);
                const Range columns = across.of(output.columns, kLineFloats);
                if (own.size() == 0 || columns.size() == 0) return;
                const int64_t step =
                    even_piece(own.size(), WinogradBlock::most_tiles(input.channels), 1);
                for (int64_t t = own.begin; t < own.end; t += step) {
                  WinogradBlock(input, {t, std::min(t + step, own.end)}, has_overflowed.data())
                      .run(weights, output, columns);
                }
              });
  // The transforms spread an infinity over a whole tile, as NaN.
  for (int64_t image = 0; image < input.images; ++image) {
    if (!has_overflowed[image]) continue;
    Windows one = input;
    one.data = input.pixel(image, 0, 0);
    one.images = 1;
    Output its = output;
    its.data += image * one.count() * output.columns;
    if (its.residual != nullptr) its.residual += image * one.count() * output.columns;
    convolve_directly(one, weights, its);
  }
}

}  // namespace torchrig::detail::HWY_NAMESPACE
