// Windows within one channel: depthwise convolutions and pools. A vector's lanes are channels.

namespace torchrig::detail::HWY_NAMESPACE {

constexpr int kDepthwisePixels = 7;

// Some adjacent outputs of a row, which share the inputs that they load. `weights` are by tap. With
// `Taps` of 1 it takes any window, column by column.
template <int Taps, int Stride, bool IsInside>
void convolve_pixels(const Windows& w, int64_t image, int64_t y, Range pixels, const float* weights,
                     float* out) {
  constexpr int kInputs = ((kDepthwisePixels - 1) * Stride) + Taps;
  const WindowAxis across = w.x;
  const int64_t channels = w.channels;
  const int64_t weight_step = padded(channels, kLanes);
  const int64_t spacing = Taps == 1 ? across.stride : 1;
  const int64_t top = w.y.place(y, 0);
  const int64_t row_step = w.y.dilation * across.input * channels;
  const Range taps{top < 0 ? pieces(-top, w.y.dilation) : 0,
                   std::min(w.y.taps, pieces(w.y.input - top, w.y.dilation))};
  const float* const data = w.pixel(image, 0, 0);
  for_vectors(channels, [&](int64_t c, auto lanes) HWY_ATTR __attribute__((always_inline)) {
    Vector sums[kDepthwisePixels];
#pragma GCC unroll 8
    for (Vector& sum : sums) sum = splat(0);
    for (int64_t i = taps.begin; i < taps.end; ++i) {
      for (int64_t j = 0; j < (Taps == 1 ? across.taps : 1); ++j) {
        Vector factors[Taps];
#pragma GCC unroll 8
        for (int k = 0; k < Taps; ++k)
          factors[k] = Whole::load(weights + (((i * across.taps) + j + k) * weight_step) + c);
        const int64_t left = across.place(pixels.begin, j);
        int64_t at = (top * across.input * channels) + (i * row_step) + (left * channels) + c;
#pragma GCC unroll 24
        for (int n = 0; n < kInputs; ++n, at += spacing * channels) {
          if (!IsInside && !across.has(left + (n * spacing))) continue;
          const Vector input = lanes.load(data + at);
#pragma GCC unroll 8
          for (int p = 0; p < kDepthwisePixels; ++p) {
            if (const int k = n - (p * Stride); k >= 0 && k < Taps)
              sums[p] = hn::MulAdd(input, factors[k], sums[p]);
          }
        }
      }
    }
#pragma GCC unroll 8
    for (int p = 0; p < kDepthwisePixels; ++p) {
      if (IsInside || p < pixels.size()) lanes.store(sums[p], out + (p * channels) + c);
    }
  });
}

template <int Taps, int Stride>
void convolve_rows(const Windows& w, Range rows, const float* weights, const Output& output) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    for (int64_t x = 0; x < w.x.output; x += kDepthwisePixels) {
      const Range pixels{x, std::min(x + kDepthwisePixels, w.x.output)};
      const bool is_inside = pixels.size() == kDepthwisePixels && w.x.has(w.x.place(x, 0)) &&
                             w.x.has(w.x.place(pixels.end - 1, w.x.taps - 1));
      const int64_t first = (row * w.x.output) + x;
      (is_inside ? convolve_pixels<Taps, Stride, true>
                 : convolve_pixels<Taps, Stride, false>)(w, row / w.y.output, row % w.y.output,
                                                         pixels, weights,
                                                         output.data + (first * w.channels));
      finish_rows(output, {first, first + pixels.size()}, {0, w.channels});
    }
  }
}

inline auto depthwise_kernel_for(const WindowAxis& x) {
  const auto is = [&](int64_t taps, int64_t stride) {
    return x.taps == taps && x.stride == stride && x.dilation == 1;
  };
  return is(3, 1)   ? convolve_rows<3, 1>
         : is(3, 2) ? convolve_rows<3, 2>
         : is(5, 1) ? convolve_rows<5, 1>
         : is(5, 2) ? convolve_rows<5, 2>
         : is(7, 1) ? convolve_rows<7, 1>
                    : convolve_rows<1, 1>;
}

inline void depthwise_convolution(const Windows& input, const float* weights,
                                  const Output& output) {
  const int64_t terms = input.count() * input.channels * (input.taps() + kElementTerms);
  in_parallel(terms, [&](Portion portion) HWY_ATTR {
    const int64_t step = padded(input.channels, kLanes);
    const Scratch by_tap(input.taps() * step);
    for (int64_t i = 1; i <= input.taps(); ++i)
      zero_run(kLanes, by_tap.data() + (i * step) - kLanes);
    copy_matrix({weights, 1, input.taps()}, input.taps(), input.channels, by_tap.data(), step);
    depthwise_kernel_for(input.x)(input, portion.of(input.images * input.y.output), by_tap.data(),
                                  output);
  });
}

inline void max_pool(const Windows& w, float* out) {
  in_parallel(w.count() * w.channels * w.taps() * 4, [&](Portion portion) HWY_ATTR {
    std::array<const float*, kMostWindowTaps> inside;
    const Range rows = portion.of(w.images * w.y.output);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t image = row / w.y.output;
      const int64_t y = row % w.y.output;
      for (int64_t x = 0; x < w.x.output; ++x) {
        size_t count = 0;
        for (int64_t i = 0; i < w.y.taps; ++i) {
          for (int64_t j = 0; j < w.x.taps && w.y.has(w.y.place(y, i)); ++j) {
            if (w.x.has(w.x.place(x, j)))
              inside[count++] = w.pixel(image, w.y.place(y, i), w.x.place(x, j));
          }
        }
        float* const to = out + (((row * w.x.output) + x) * w.channels);
        for_vectors(w.channels, [&](int64_t c, auto lanes) HWY_ATTR {
          Vector most = splat(-INFINITY);
          auto is_nan = hn::IsNaN(most);
          for (const float* pixel : std::span(inside.data(), count)) {
            const Vector value = lanes.load(pixel + c);
            most = hn::Max(most, value);
            is_nan = hn::Or(is_nan, hn::IsNaN(value));
          }
          lanes.store(hn::IfThenElse(is_nan, splat(NAN), most), to + c);
        });
      }
    }
  });
}

// Runs of pixels are summed first. That keeps the rounding small, and a thread on its own pixels.
inline void mean_pool(const Windows& w, float* out) {
  const int64_t pixels = w.y.input * w.x.input;
  const int64_t channels = w.channels;
  const int64_t run = even_piece(pixels, std::max<int64_t>(32, std::lround(std::sqrt(pixels))), 1);
  const int64_t runs = pieces(pixels, run);
  const auto add_rows = [channels](const float* from, int64_t rows, float factor, float* to)
                            HWY_ATTR {
                              for_vectors(channels, [=](int64_t c, auto lanes) HWY_ATTR {
                                Vector sum = splat(0);
                                for (int64_t r = 0; r < rows; ++r)
                                  sum = hn::Add(sum, lanes.load(from + (r * channels) + c));
                                lanes.store(hn::Mul(sum, splat(factor)), to + c);
                              });
                            };
  const Scratch sums(w.images * runs * channels);
  in_parallel(w.images * pixels * channels * 8, [&](Portion portion) HWY_ATTR {
    const Range own = portion.of(w.images * runs);
    for (int64_t i = own.begin; i < own.end; ++i) {
      const int64_t first = i % runs * run;
      add_rows(w.pixel(i / runs, 0, first), std::min(run, pixels - first), 1,
               sums.data() + (i * channels));
    }
  });
  for (int64_t image = 0; image < w.images; ++image)
    add_rows(sums.data() + (image * runs * channels), runs, 1 / static_cast<float>(pixels),
             out + (image * channels));
}

}  // namespace torchrig::detail::HWY_NAMESPACE
