// Low-rank updates of a linear layer's result, where each run of rows has its own.

namespace torchrig::detail::HWY_NAMESPACE {

// Up to four rows, which share each load of the update's matrices.
inline void add_low_rank_to_rows(const InputRows& input, const LowRankRows& update, Range rows,
                                 const Output& output, float* middle) {
  std::array<const float*, 4> x{};
  for (int64_t i = 0; i < 4; ++i)
    x[i] = input.data + (std::min(rows.begin + i, rows.end - 1) * input.stride);
  for (int64_t k = 0; k < update.rank; ++k) {
    const float* const down = update.down + (k * input.depth);
    Vector a = splat(0);
    Vector b = a;
    Vector c = a;
    Vector d = a;
    for_vectors(input.depth, [&](int64_t at, auto lanes) HWY_ATTR {
      const Vector w = lanes.load(down + at);
      a = hn::MulAdd(lanes.load(x[0] + at), w, a);
      b = hn::MulAdd(lanes.load(x[1] + at), w, b);
      c = hn::MulAdd(lanes.load(x[2] + at), w, c);
      d = hn::MulAdd(lanes.load(x[3] + at), w, d);
    });
    hn::StoreU(sums_of_four(a, b, c, d), Quad(), middle + (4 * k));
  }
  for_vectors(output.columns, [&](int64_t at, auto lanes) HWY_ATTR {
    Vector a = splat(0);
    Vector b = a;
    Vector c = a;
    Vector d = a;
    for (int64_t k = 0; k < update.rank; ++k) {
      const Vector w = lanes.load(update.up + (k * output.columns) + at);
      a = hn::MulAdd(splat(middle[4 * k]), w, a);
      b = hn::MulAdd(splat(middle[(4 * k) + 1]), w, b);
      c = hn::MulAdd(splat(middle[(4 * k) + 2]), w, c);
      d = hn::MulAdd(splat(middle[(4 * k) + 3]), w, d);
    }
    const Vector scale = update.scale != nullptr ? lanes.load(update.scale + at) : splat(1);
    const Vector shift = update.shift != nullptr ? lanes.load(update.shift + at) : splat(0);
    const auto add_to = [&](int64_t row, Vector sum) HWY_ATTR {
      if (row >= rows.end) return;
      float* const out = output.data + (row * output.columns) + at;
      lanes.store(hn::MulAdd(hn::Add(lanes.load(out), sum), scale, shift), out);
    };
    add_to(rows.begin, a);
    add_to(rows.begin + 1, b);
    add_to(rows.begin + 2, c);
    add_to(rows.begin + 3, d);
  });
}

inline void add_low_rank(const InputRows& input, std::span<const LowRankRows> updates,
                         const Output& output) {
  int64_t most_rank = 1;
  for (const LowRankRows& update : updates) most_rank = std::max(most_rank, update.rank);
  in_parallel(input.count * most_rank * (input.depth + output.columns), [&](Portion portion) {
    const Range own = portion.of(input.count, 4);
    const Scratch middle(4 * most_rank);
    for (const LowRankRows& update : updates) {
      const int64_t end = std::min(own.end, update.rows.end);
      for (int64_t row = std::max(own.begin, update.rows.begin); row < end; row += 4)
        add_low_rank_to_rows(input, update, {row, std::min(row + 4, end)}, output, middle.data());
    }
  });
}

}  // namespace torchrig::detail::HWY_NAMESPACE
