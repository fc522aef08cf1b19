// Linear layers with int8 weights. Both ways below add a row's terms in the same order: its blocks,
// and then the refined ones.

namespace torchrig::detail::HWY_NAMESPACE {

using Bytes = hn::CappedTag<int8_t, kQuantizedBlock>;
constexpr int64_t kBytes = hn::MaxLanes(Bytes());
constexpr int64_t kMostInt8DotRows = (kLanes / 4) + 1;

// Past the last row, that row again.
HWY_INLINE const int8_t* weights_of(const Projection& p, int64_t row) {
  return static_cast<const int8_t*>(p.weights) +
         (std::min(row, p.output.columns - 1) * p.row_stride);
}

HWY_INLINE hn::Vec<Bytes> with_offset(hn::Vec<Bytes> weights) {
  return hn::Xor(weights, hn::Set(Bytes(), int8_t{-kWeightOffset}));
}

HWY_INLINE hn::Vec<Bytes> load_up_to(const int8_t* row, int64_t k, int64_t depth) {
  return k < depth ? hn::LoadN(Bytes(), row + k, depth - k) : hn::Zero(Bytes());
}

// One row, whose blocks stay whole. It meets four rows of weights at a time.
class Int8Row {
 public:
  Int8Row(const float* row, int64_t depth)
      : depth_(depth), blocks_(pieces(depth, kQuantizedBlock)), terms_(padded(blocks_, kLanes)) {
    // The lanes are the blocks.
    const Scratch whole(std::ssize(terms_) * kQuantizedBlock);
    std::fill(std::copy_n(row, depth, whole.data()),
              whole.data() + (terms_.size() * kQuantizedBlock), 0.0F);
    const MatrixView blocks{whole.data(), kQuantizedBlock, 1};
    alignas(64) std::array<float, kBlockFloats> lanes;
    const auto term = [&](int64_t block, int lane) {
      Term made{.scale = lanes[(kScalePart * kLanes) + lane],
                .start = lanes[(kStartPart * kLanes) + lane],
                .block = block};
      for (int quad = 0; quad < kQuads; ++quad) made.quads[quad] = lanes[(quad * kLanes) + lane];
      return made;
    };
    for (int64_t b = 0; b < blocks_; b += kLanes) {
      round_block({blocks.from(b, 0), kLanes, kQuantizedBlock}, lanes.data());
      for (int lane = 0; lane < kLanes; ++lane) terms_[b + lane] = term(b + lane, lane);
    }
    terms_.resize(blocks_);
    float total = 0;
    for (const Term& each : terms_) total = std::fma(each.scale, each.scale, total);
    for (int64_t b = 0; b < blocks_; ++b) {
      if (!(terms_[b].scale * terms_[b].scale > total * refined_share(blocks_))) continue;
      quantize_remainder(blocks.from(b, 0), 1, kQuantizedBlock, hn::FirstN(Floats(), 1),
                         lanes.data());
      terms_.push_back(term(b, 0));
    }
  }

  // `scales` are those of the four rows, by block.
  hn::Vec<Quad> multiply(const Projection& p, int64_t column, const float* scales) const {
    using Sums = hn::Repartition<int32_t, Bytes>;
    const int64_t depth = depth_;
    const int64_t ahead = 8 * p.row_stride;
    const std::array weights{weights_of(p, column), weights_of(p, column + 1),
                             weights_of(p, column + 2), weights_of(p, column + 3)};
    auto total = hn::Zero(Quad());
    const auto add = [&](const Term& term, const auto& load) HWY_ATTR
        __attribute__((always_inline)) {
          const int64_t first = term.block * kQuantizedBlock;
          hn::Vec<Sums> sums[4];
#pragma GCC unroll 4
          for (int c = 0; c < 4; ++c) {
            prefetch(address(weights[c], ahead + first));
            sums[c] = hn::Zero(Sums());
#pragma GCC unroll 2
            for (int64_t i = 0; i < kQuantizedBlock; i += kBytes) {
              sums[c] = add_quad_products(
                  sums[c], hn::BitCast(Sums(), with_offset(load(weights[c], first + i))),
                  hn::BitCast(Sums(), hn::LoadU(hn::RebindToFloat<Sums>(), &term.quads[i / 4])));
            }
          }
          const auto exact =
              hn::Add(sums_of_four(sums[0], sums[1], sums[2], sums[3]),
                      hn::BitCast(hn::RebindToSigned<Quad>(), hn::Set(Quad(), term.start)));
          const auto scale =
              hn::Mul(hn::LoadU(Quad(), scales + (4 * term.block)), hn::Set(Quad(), term.scale));
          total = hn::MulAdd(hn::ConvertTo(Quad(), exact), scale, total);
        };
    const std::span<const Term> terms = terms_;
    for (const Term& term : terms.first(depth / kQuantizedBlock))
      add(term, [](const int8_t* row, int64_t k) HWY_ATTR { return hn::LoadU(Bytes(), row + k); });
    for (const Term& term : terms.subspan(depth / kQuantizedBlock))
      add(term, [=](const int8_t* row, int64_t k) HWY_ATTR { return load_up_to(row, k, depth); });
    return total;
  }

 private:
  // The bits of `quads` and `start` are those of integers.
  struct Term {
    std::array<float, kQuads> quads = {};
    float scale = 0;
    float start = 0;
    int64_t block = 0;
  };

  int64_t depth_;
  int64_t blocks_;
  std::vector<Term> terms_;
};

inline void take_int8_dot_products(std::span<const Int8Row> rows, int64_t blocks,
                                   const Projection& p, Range columns) {
  const Scratch scales(4 * blocks);
  for (int64_t c = columns.begin; c < columns.end; c += 4) {
    const int64_t count = std::min<int64_t>(4, columns.end - c);
    if (count < 4) std::fill_n(scales.data(), 4 * blocks, 0.0F);
    for (int64_t i = 0; i < 4 * blocks; i += kLineFloats)
      prefetch(address(p.scales, ((c + 8) * blocks) + i));
    copy_matrix({p.scales + (c * blocks), 1, blocks}, blocks, count, scales.data(), 4);
    for (size_t r = 0; r < rows.size(); ++r)
      hn::StoreN(rows[r].multiply(p, c, scales.data()), Quad(),
                 p.output.data + (r * p.output.columns) + c, count);
  }
}

// More rows, which are the lanes, in panels of two vectors. They are rounded once, for all threads.
class Int8Panels {
 public:
  Int8Panels(const InputRows& input, Range rows)
      : input_{input.data, input.stride, 1},
        rows_(rows),
        depth_(input.depth),
        blocks_(pieces(depth_, kQuantizedBlock)),
        rounded_(panels() * blocks_ * kPanelFloats) {
    in_parallel(panels() * kPanelRows * depth_ * 32, panels() * 64, blocks_,
                [&](Portion down, Portion across) HWY_ATTR {
                  const Range own = down.of(panels());
                  const Range blocks = across.of(blocks_);
                  for (int64_t v = 2 * own.begin; v < 2 * own.end && rows_in(v) > 0; ++v) {
                    for (int64_t b = blocks.begin; b < blocks.end; ++b)
                      round_block({source(v, b), rows_in(v), length_of(b)}, rounded(v, b));
                  }
                });
  }

  void run(std::span<const Projection> projections, Portion down, Portion across,
           const LayerKernels& kernels) const {
    const Range own = down.of(panels());
    if (own.size() == 0) return;
    const int64_t step =
        even_piece(own.size(), std::clamp<int64_t>((80 << 10) / (blocks_ * kPanelFloats), 1, 8), 1);
    const Scratch refined(step * std::min(blocks_, kMostRefined * kPanelRows) * kPanelFloats);
    for (int64_t first = own.begin; first < own.end; first += step) {
      std::vector<std::vector<Term>> terms;
      float* room = refined.data();
      for (int64_t i = first; i < std::min(first + step, own.end); ++i)
        terms.push_back(terms_of(i, room));
      const int64_t top = rows_.begin + (first * kPanelRows);
      const Range rows{top, std::min(top + (std::ssize(terms) * kPanelRows), rows_.end)};
      for (const Projection& p : projections)
        multiply(terms, rows, p, across.of(p.output.columns, kLineFloats), kernels);
    }
  }

 private:
  static constexpr int64_t kPanelRows = int64_t{2} * kLanes;
  static constexpr int64_t kPanelFloats = 2 * kBlockFloats;
  static constexpr int kStrip = 8;
  // A block of a strip has the bytes of each row.
  static constexpr int64_t kStripFloats = int64_t{kStrip} * kQuads;

  struct Term {
    const float* inputs;
    int64_t block;
  };

  int64_t panels() const { return pieces(rows_.size(), kPanelRows); }
  int64_t rows_in(int64_t v) const {
    return std::min<int64_t>(kLanes, rows_.size() - (v * kLanes));
  }
  int64_t length_of(int64_t b) const {
    return std::min(kQuantizedBlock, depth_ - (b * kQuantizedBlock));
  }
  MatrixView source(int64_t v, int64_t b) const {
    return input_.from(rows_.begin + (v * kLanes), b * kQuantizedBlock);
  }
  float* rounded(int64_t v, int64_t b) const {
    return rounded_.data() + (((v / 2 * blocks_) + b) * kPanelFloats) + (v % 2 * kBlockFloats);
  }

  // The refined blocks go to `room`, which moves on.
  std::vector<Term> terms_of(int64_t panel, float*& room) const {
    const int vectors = rows_in((2 * panel) + 1) > 0 ? 2 : 1;
    const auto scale = [&](int v, int64_t b) HWY_ATTR {
      return Whole::load(rounded((2 * panel) + v, b) + (kScalePart * kLanes));
    };
    std::vector<Term> terms;
    terms.reserve(blocks_ + kMostRefined);
    Vector totals[2] = {splat(0), splat(0)};
    for (int64_t b = 0; b < blocks_; ++b) {
      terms.push_back({rounded(2 * panel, b), b});
      for (int v = 0; v < vectors; ++v) totals[v] = hn::MulAdd(scale(v, b), scale(v, b), totals[v]);
    }
    const Vector share = splat(refined_share(blocks_));
    for (int64_t b = 0; b < blocks_; ++b) {
      const auto chosen = [&](int v) HWY_ATTR {
        return hn::Gt(hn::Mul(scale(v, b), scale(v, b)), hn::Mul(totals[v], share));
      };
      if (hn::AllFalse(Floats(), hn::Or(chosen(0), chosen(vectors - 1)))) continue;
      for (int v = 0; v < vectors; ++v) {
        quantize_remainder(source((2 * panel) + v, b), rows_in((2 * panel) + v), length_of(b),
                           chosen(v), room + (v * kBlockFloats));
      }
      terms.push_back({std::exchange(room, room + kPanelFloats), b});
    }
    return terms;
  }

  void multiply(const std::vector<std::vector<Term>>& panels, Range rows, const Projection& p,
                Range all, const LayerKernels& kernels) const {
    constexpr int64_t kColumns = 8 * kStrip;
    const int64_t stride = std::ssize(panels) * kPanelRows;
    const Scratch sums(kColumns * stride);
    const Scratch staged(blocks_ * (kStripFloats + kStrip));
    // The tiles share the prefetch of the next strip.
    const int64_t share = pieces(kStrip * kQuantizedBlock, 2 * std::ssize(panels));
    for (int64_t first = all.begin; first < all.end; first += kColumns) {
      const Range columns{first, std::min(first + kColumns, all.end)};
      for (int64_t c = first; c < columns.end; c += kStrip) {
        Strip strip{staged.data(), stage(p, c, staged.data()), blocks_,
                    address(weights_of(p, c), kStrip * p.row_stride), share};
        for (int64_t i = 0; i < std::ssize(panels); ++i) {
          float* const out = sums.data() + ((c - first) * stride) + (i * kPanelRows);
          if (rows.size() - (i * kPanelRows) <= kLanes) {
            multiply_tile<kStrip, 1>(strip, 0, panels[i], out, stride);
            continue;
          }
          for (const int row : {0, kStrip / 2})
            multiply_tile<kStrip / 2, 2>(strip, row, panels[i], out + (row * stride), stride);
        }
      }
      for (int64_t r = rows.begin; r < rows.end; r += 8) {
        const Range some{r, std::min(r + 8, rows.end)};
        copy_matrix({sums.data() + (r - rows.begin), 1, stride}, some.size(), columns.size(),
                    p.output.data + (r * p.output.columns) + first, p.output.columns);
        kernels.finish_rows(p.output, some, columns);
      }
    }
  }

  // Lays the weights of a strip out by block and then by row. Returns its scales, by row.
  const float* stage(const Projection& p, int64_t column, float* to) const {
    const int64_t depth = depth_;
    for (int r = 0; r < kStrip; ++r) {
      const int8_t* const from = weights_of(p, column + r);
      auto* const row = reinterpret_cast<int8_t*>(to + (r * kQuads));
      const auto put = [=](int64_t k, auto bytes) HWY_ATTR {
        const int64_t within = kBytes < kQuantizedBlock ? k % kQuantizedBlock : 0;
        hn::StoreU(with_offset(bytes), Bytes(), row + ((k - within) * kStrip) + within);
      };
      int64_t k = 0;
#pragma GCC unroll 4
      for (; k + kBytes <= depth; k += kBytes) put(k, hn::LoadU(Bytes(), from + k));
      for (; k % kQuantizedBlock != 0 || k < depth; k += kBytes) put(k, load_up_to(from, k, depth));
    }
    const float* const scales = p.scales + (column * blocks_);
    for (int64_t i = 0; i < kStrip * blocks_; i += kLineFloats)
      prefetch(address(scales, (kStrip * blocks_) + i));
    const int64_t count = p.output.columns - column;
    if (count >= kStrip) return scales;
    float* const filled = to + (blocks_ * kStripFloats);
    std::fill(std::copy_n(scales, count * blocks_, filled), filled + (kStrip * blocks_), 0.0F);
    return filled;
  }

  struct Strip {
    const float* weights;
    const float* scales;
    int64_t blocks;
    uintptr_t fetched;
    int64_t fetch_step;
  };

  // The sums in float32 stay in memory, since those of a block take half of AVX2's registers.
  template <int Rows, int Vectors>
  HWY_NOINLINE static void multiply_tile(Strip& given, int row, std::span<const Term> terms,
                                         float* out, int64_t stride) {
    constexpr int kSums = Rows * Vectors;
    const auto ints = [](Vector bits) HWY_ATTR { return hn::BitCast(Ints(), bits); };
    Strip strip = given;
    alignas(64) std::array<float, kSums * kLanes> totals;
    alignas(64) std::array<int32_t, kSums * kLanes> first_half;
    for (int i = 0; i < kSums; ++i) Whole::store(splat(0), &totals[i * kLanes]);
    for (const Term term : terms) {
      const float* const weights = strip.weights + (term.block * kStripFloats) + (row * kQuads);
      const float* const scales = strip.scales + (row * strip.blocks) + term.block;
      const auto input = [&](int i, int part) HWY_ATTR {
        return Whole::load(term.inputs + (i % Vectors * kBlockFloats) + (part * kLanes));
      };
      IntVector sums[kSums];
#pragma GCC unroll 8
      for (int quad = 0; quad < kQuads; ++quad) {
        if (quad % 4 == 0) prefetch(strip.fetched + (quad / 4 * strip.fetch_step / 2));
#pragma GCC unroll 8
        for (int i = 0; i < kSums; ++i) {
          if (quad == 0) sums[i] = ints(input(i, kAddsInShorts ? kHalfStartParts : kStartPart));
          if (kAddsInShorts && quad == 4) {
            hn::Store(widened_pairs(hn::BitCast(Shorts(), sums[i])), Ints(),
                      &first_half[i * kLanes]);
            sums[i] = ints(input(i, kHalfStartParts + 1));
          }
          sums[i] = add_products(sums[i], ints(splat(weights[(i / Vectors * kQuads) + quad])),
                                 ints(input(i, quad)));
        }
      }
      // GCC would otherwise keep these in registers, and spill the others.
      if (kAddsInShorts) asm("" : "+m"(first_half), "+m"(totals));
      Vector own_scales[Vectors];
#pragma GCC unroll 2
      for (int v = 0; v < Vectors; ++v) own_scales[v] = input(v, kScalePart);
#pragma GCC unroll 8
      for (int i = 0; i < kSums; ++i) {
        if (kAddsInShorts) {
          sums[i] = hn::Add(widened_pairs(hn::BitCast(Shorts(), sums[i])),
                            hn::Load(Ints(), &first_half[i * kLanes]));
        }
        const Vector scale =
            hn::Mul(splat(scales[i / Vectors * strip.blocks]), own_scales[i % Vectors]);
        float* const total = &totals[i * kLanes];
        Whole::store(hn::MulAdd(hn::ConvertTo(Floats(), sums[i]), scale, Whole::load(total)),
                     total);
      }
      strip.fetched += strip.fetch_step;
    }
    given.fetched += strip.blocks * strip.fetch_step;
    for (int i = 0; i < kSums; ++i)
      Whole::store(Whole::load(&totals[i * kLanes]),
                   out + (i / Vectors * stride) + (i % Vectors * kLanes));
  }

  // In 16 bits where that is how this processor adds.
  static HWY_INLINE IntVector add_products(IntVector sums, IntVector weights, IntVector inputs) {
    if constexpr (!kAddsInShorts) return add_quad_products(sums, weights, inputs);
    sums =
        hn::BitCast(Ints(), hn::Add(hn::BitCast(Shorts(), sums), pair_products(weights, inputs)));
#if HWY_ARCH_X86
    // GCC would put these additions off, and spill the products.
    asm("" : "+v"(sums.raw));
#endif
    return sums;
  }

  MatrixView input_;
  Range rows_;
  int64_t depth_;
  int64_t blocks_;
  Scratch rounded_;
};

inline void int8_linear(const InputRows& input, std::span<const Projection> projections) {
  const LayerKernels& kernels = *layer_kernels(!HWY_ARCH_X86            ? InstructionSet::kNeon
                                               : HWY_TARGET == HWY_AVX2 ? InstructionSet::kAvx2
                                                                        : InstructionSet::kAvx512);
  int64_t columns = 0;
  for (const Projection& p : projections) columns += p.output.columns;
  if (input.count <= kMostInt8DotRows) {
    return in_parallel(2 * columns * input.depth, [&](Portion portion) HWY_ATTR {
      std::vector<Int8Row> rows;
      rows.reserve(input.count);
      for (int64_t r = 0; r < input.count; ++r)
        rows.emplace_back(input.data + (r * input.stride), input.depth);
      for (const Projection& p : projections) {
        const Range own = portion.of(p.output.columns, kLineFloats);
        take_int8_dot_products(rows, pieces(input.depth, kQuantizedBlock), p, own);
        kernels.finish_rows(p.output, {0, input.count}, own);
      }
    });
  }
  const int64_t step = even_piece(input.count, std::max<int64_t>((4 << 20) / input.depth, 64), 64);
  for (int64_t first = 0; first < input.count; first += step) {
    const Range rows{first, std::min(first + step, input.count)};
    const Int8Panels panels(input, rows);
    in_parallel(rows.size() * columns * input.depth / 2, rows.size(), columns,
                [&](Portion down, Portion across)
                    HWY_ATTR { panels.run(projections, down, across, kernels); });
  }
}

}  // namespace torchrig::detail::HWY_NAMESPACE
