// Epilogues, normalisations and chains of element-wise functions.

namespace torchrig::detail::HWY_NAMESPACE {

// A pass over an element takes about as long as this many multiply-adds.
constexpr int64_t kElementTerms = 16;

template <typename Function>
HWY_NOINLINE void finish_with(const Function function, const Output& output, const float* from,
                              Range rows, Range columns) {
  const int64_t stride = output.columns;
  const float* const scales = output.scale;
  const float* const shifts = output.shift;
  const float* const residual = output.residual;
  const bool adds_last = output.adds_residual_last;
  float* const out = output.data;
  for (int64_t row = rows.begin; row < rows.end; row += 8) {
    const int64_t end = std::min(row + 8, rows.end) * stride;
    for_vectors(columns.size(), [&](int64_t i, auto lanes) HWY_ATTR {
      const int64_t column = columns.begin + i;
      const Vector scale = scales != nullptr ? lanes.load(scales + column) : splat(1);
      const Vector shift = shifts != nullptr ? lanes.load(shifts + column) : splat(0);
      int64_t at = (row * stride) + column;
      for (; residual == nullptr && at < end; at += stride)
        lanes.store(function(hn::MulAdd(lanes.load(from + at), scale, shift), shift), out + at);
      for (; at < end; at += stride) {
        const Vector added = lanes.load(residual + at);
        Vector x = hn::MulAdd(lanes.load(from + at), scale, shift);
        x = function(adds_last ? x : hn::Add(x, added), shift);
        lanes.store(adds_last ? hn::Add(x, added) : x, out + at);
      }
    });
  }
}

// `from` is laid out as the output is, and may be the output itself.
inline void finish_from(const float* from, const Output& output, Range rows, Range columns) {
  with_function(output.activation, [&](const auto& function) HWY_ATTR {
    finish_with(function, output, from, rows, columns);
  });
}

// Passes a block of the output through its epilogue.
inline void finish_rows(const Output& output, Range rows, Range columns) {
  if (output.scale != nullptr || output.shift != nullptr || output.residual != nullptr ||
      output.activation.function != ElementFunction::kIdentity)
    finish_from(output.data, output, rows, columns);
}

// Writes or adds sums that have a row for each column of the output.
inline void write_transposed(const float* sums, int64_t stride, const Output& output, Range rows,
                             Range columns, bool adds, bool finishes) {
  for (int64_t r = rows.begin; r < rows.end; r += 4) {
    const Range four{r, std::min(r + 4, rows.end)};
    copy_matrix({sums + (r - rows.begin), 1, stride}, four.size(), columns.size(),
                output.data + (r * output.columns) + columns.begin, output.columns, adds ? 1 : 0);
    if (finishes) finish_rows(output, four, columns);
  }
}

inline void finish(const InputRows& input, const Output& output) {
  in_parallel(input.count * input.depth * kElementTerms, [&](Portion portion) HWY_ATTR {
    finish_from(input.data, output, portion.of(input.count), {0, output.columns});
  });
}

inline void fold_norm(const ChannelNorm& norm, const float* bias, int64_t channels, float* scale,
                      float* shift) {
  for_vectors(channels, [&](int64_t c, auto lanes) HWY_ATTR {
    const auto load = [&](const float* from, float otherwise) HWY_ATTR {
      return from != nullptr ? lanes.load(from + c) : splat(otherwise);
    };
    const Vector factor =
        hn::Div(load(norm.weight, 1), hn::Sqrt(hn::Add(load(norm.variance, 1), splat(norm.eps))));
    lanes.store(factor, scale + c);
    lanes.store(hn::MulAdd(hn::Sub(load(bias, 0), load(norm.mean, 0)), factor, load(norm.bias, 0)),
                shift + c);
  });
}

// The sum of term(x) over a row. Short runs keep the rounding small, and overlap in the processor.
template <typename Term>
HWY_INLINE double sum_of(const float* row, int64_t count, const Term& term) {
  constexpr int64_t kRun = 8 * kLanes;
  double total = 0;
  for (int64_t start = 0; start < count; start += 64 * kRun) {
    Vector sum = splat(0);
    for (int64_t first = start; first < std::min(count, start + (64 * kRun)); first += kRun) {
      Vector run = splat(0);
      for_vectors(std::min(kRun, count - first), [&](int64_t i, auto lanes) HWY_ATTR {
        run = hn::Add(run, lanes.or_else(term(lanes.load(row + first + i)), 0));
      });
      sum = hn::Add(sum, run);
    }
    total += hn::ReduceSum(Floats(), sum);
  }
  return total;
}

template <typename Term>
HWY_INLINE float mean_of(const float* row, int64_t count, const Term& term) {
  return static_cast<float>(sum_of(row, count, term) / static_cast<double>(count));
}

inline void normalize(const InputRows& input, float eps, bool centres, const Output& output) {
  const int64_t count = input.depth;
  in_parallel(input.count * count * kElementTerms, [&](Portion portion) HWY_ATTR {
    const Range rows = portion.of(input.count);
    const float* const scale = output.scale;
    const float* const shift = output.shift;
    for (int64_t r = rows.begin; r < rows.end; ++r) {
      const float* const row = input.data + (r * input.stride);
      float* const out = output.data + (r * count);
      const Vector mean =
          splat(centres ? mean_of(row, count, [](Vector x) HWY_ATTR { return x; }) : 0);
      const float variance = mean_of(row, count, [&](Vector x) HWY_ATTR {
        return hn::Mul(hn::Sub(x, mean), hn::Sub(x, mean));
      });
      const Vector factor = splat(1 / std::sqrt(variance + eps));
      for_vectors(count, [&](int64_t i, auto lanes) HWY_ATTR {
        Vector x = hn::Mul(hn::Sub(lanes.load(row + i), mean), factor);
        if (scale != nullptr) x = hn::Mul(x, lanes.load(scale + i));
        lanes.store(shift != nullptr ? hn::Add(x, lanes.load(shift + i)) : x, out + i);
      });
    }
  });
}

// Lays a block of an input out with no gaps, unless it is so already.
inline const float* dense_block(MatrixView from, int64_t rows, int64_t columns, float* to) {
  if (from.column_stride == 1 && (rows == 1 || from.row_stride == columns)) return from.data;
  if (from.column_stride != 0) copy_matrix(from, rows, columns, to, columns);
  for (int64_t r = 0; from.column_stride == 0 && r < rows; ++r) {
    for (int64_t c = 0; c < columns; c += kLanes)
      Whole::store(splat(*from.from(r, 0).data), to + (r * columns) + c);
  }
  return to;
}

inline void run_step(const Activation& activation, const float* x, const float* y, int64_t count,
                     float* out) {
  with_function(activation, [=](const auto& function) HWY_ATTR {
    for_vectors(count, [=](int64_t i, auto lanes) HWY_ATTR {
      lanes.store(function(lanes.load(x + i), lanes.load(y + i)), out + i);
    });
  });
}

// Each step runs over a block that stays in the first-level cache. Short rows share a block.
inline void run_chain(const ElementChain& chain) {
  constexpr int64_t kBlock = 512;
  constexpr int64_t kSlot = kBlock + kLineFloats;
  const Scratch scratch((kMostChainInputs + kMostChainSteps) * kSlot);
  // Long rows are worth a block each, which spares copying an input that is the same in all of
  // them.
  const int64_t row_step =
      chain.out_stride == chain.columns && chain.columns < kBlock / 4 ? kBlock / chain.columns : 1;
  std::array<const float*, kMostChainInputs + kMostChainSteps> operands{};
  for (int64_t r = 0; r < chain.rows; r += row_step) {
    const int64_t rows = std::min(row_step, chain.rows - r);
    for (int64_t c = 0; c < chain.columns; c += kBlock) {
      const int64_t columns = std::min(kBlock, chain.columns - c);
      size_t next = 0;
      for (const MatrixView& input : chain.inputs) {
        const bool is_as_before = r > 0 && input.row_stride == 0 && chain.columns <= kBlock;
        if (!is_as_before)
          operands[next] =
              dense_block(input.from(r, c), rows, columns, scratch.data() + (next * kSlot));
        ++next;
      }
      for (const ChainStep& step : chain.steps) {
        float* const out = &step == &chain.steps.back() ? chain.out + (r * chain.out_stride) + c
                                                        : scratch.data() + (next * kSlot);
        run_step(step.activation, operands[step.first], operands[step.second], rows * columns, out);
        operands[next++] = out;
      }
    }
  }
}

}  // namespace torchrig::detail::HWY_NAMESPACE
