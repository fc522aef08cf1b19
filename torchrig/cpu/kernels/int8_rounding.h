// Rounds a layer's inputs to int8, block by block, and multiplies bytes.
//
// Note [Products of bytes]
// x86 multiplies unsigned bytes by signed ones. So the weights get 128 added as they are loaded,
// and each sum starts at -128 times the sum of its inputs. Without VNNI, two adjacent products are
// added in 16 bits, which saturate, and widening those takes a second multiplication. So there a
// block's scale also keeps the sum of each two inputs within 127, and that of the sizes of eight
// within 251. Their products can then be added in 16 bits, which may wrap on the way. A block's sum
// is exact in any case.

namespace torchrig::detail::HWY_NAMESPACE {

using Ints = hn::RebindToSigned<Floats>;
using IntVector = hn::Vec<Ints>;
using Shorts = hn::Repartition<int16_t, Floats>;

constexpr int kQuads = kQuantizedBlock / 4;
constexpr int kWeightOffset = HWY_ARCH_X86 ? 128 : 0;
constexpr bool kAddsInShorts = HWY_ARCH_X86 && HWY_TARGET != HWY_AVX3_DL;
// A block of a vector's lanes has its bytes four at a time, its scales, where its sums start, and
// where those of each half start in 16 bits.
constexpr int kScalePart = kQuads;
constexpr int kStartPart = kQuads + 1;
constexpr int kHalfStartParts = kQuads + 2;
constexpr int64_t kBlockFloats = int64_t{kHalfStartParts + (kAddsInShorts ? 2 : 0)} * kLanes;

template <typename V>
HWY_INLINE auto pair_products(V weights, V inputs) {
  using Tag = hn::DFromV<V>;
  return hn::SatWidenMulPairwiseAdd(hn::Repartition<int16_t, Tag>(),
                                    hn::BitCast(hn::Repartition<uint8_t, Tag>(), weights),
                                    hn::BitCast(hn::Repartition<int8_t, Tag>(), inputs));
}

template <typename V>
HWY_INLINE auto widened_pairs(V shorts) {
  return hn::WidenMulPairwiseAdd(hn::Repartition<int32_t, hn::DFromV<V>>(), shorts,
                                 hn::Set(hn::DFromV<V>(), 1));
}

// Adds to each lane the products of its four bytes.
template <typename V>
HWY_INLINE V add_quad_products(V sums, V weights, V inputs) {
  using Tag = hn::DFromV<V>;
  using Weight = std::conditional_t<kWeightOffset != 0, uint8_t, int8_t>;
  if constexpr (kAddsInShorts) {
    return hn::Add(sums, widened_pairs(pair_products(weights, inputs)));
  } else {
    return hn::SumOfMulQuadAccumulate(Tag(), hn::BitCast(hn::Repartition<Weight, Tag>(), weights),
                                      hn::BitCast(hn::Repartition<int8_t, Tag>(), inputs), sums);
  }
}

// Up to a block of each of `rows` rows, which become the lanes. Zeros fill it up.
struct InputBlock {
  InputBlock(MatrixView from, int64_t rows, int64_t length) {
    if (rows < kLanes || length < kQuantizedBlock) values.fill(0);
    copy_matrix(from.transposed(), length, rows, values.data(), kLanes);
  }

  HWY_INLINE Vector at(int i) const { return Whole::load(&values[i * kLanes]); }

  alignas(64) std::array<float, kQuantizedBlock * kLanes> values;
};

inline void round_block(const InputBlock& block, float* to) {
  const auto x = [&](int i) HWY_ATTR { return block.at(i); };
  const auto put = [=](int part, auto values) HWY_ATTR {
    Whole::store(hn::BitCast(Floats(), values), to + (part * kLanes));
  };
  Vector most = splat(1e-30F);
  Vector nan_unless_finite = splat(0);
#pragma GCC unroll 4
  for (const int first : {0, 2, 16, 18}) {
    Vector sizes = splat(0);
    Vector largest = splat(0);
#pragma GCC unroll 4
    for (int i = first; i < first + 16; i += 4) {
      sizes = hn::Add(sizes, hn::Add(hn::Abs(x(i)), hn::Abs(x(i + 1))));
      Vector larger = hn::Max(hn::Abs(x(i)), hn::Abs(x(i + 1)));
      if (kAddsInShorts) larger = hn::Max(larger, hn::Abs(hn::Add(x(i), x(i + 1))));
      largest = hn::Max(largest, larger);
    }
    most = hn::Max(most, hn::Max(largest, hn::Mul(sizes, splat(kAddsInShorts ? 127.F / 251 : 0))));
    nan_unless_finite = hn::Add(nan_unless_finite, hn::Sub(sizes, sizes));
  }
  put(kScalePart, hn::MulAdd(most, splat(1.F / 127), nan_unless_finite));
  const Vector factor = hn::Div(splat(127), most);
  const IntVector offsets =
      hn::BitCast(Ints(), hn::Set(hn::Repartition<uint8_t, Ints>(), kWeightOffset));
  IntVector start = hn::Zero(Ints());
#pragma GCC unroll 2
  for (int half = 0; half < 2; ++half) {
    auto half_start = hn::Zero(Shorts());
#pragma GCC unroll 4
    for (int quad = 4 * half; quad < 4 * (half + 1); ++quad) {
      // Adding this leaves the nearest whole number in the low bits.
      const auto byte = [&](int i) HWY_ATTR {
        const Vector rounded = hn::MulAdd(x((4 * quad) + i), factor, splat(0x1.8p23F));
        return hn::And(hn::BitCast(Ints(), rounded), hn::Set(Ints(), 255));
      };
      const IntVector bytes =
          hn::Or(hn::Or(byte(0), hn::ShiftLeft<8>(byte(1))),
                 hn::Or(hn::ShiftLeft<16>(byte(2)), hn::ShiftLeft<24>(byte(3))));
      put(quad, bytes);
      if (kAddsInShorts) half_start = hn::Sub(half_start, pair_products(offsets, bytes));
      if (!kAddsInShorts) start = add_quad_products(start, offsets, bytes);
    }
    if (!kAddsInShorts) continue;
    put(kHalfStartParts + half, half_start);
    start = hn::Sub(start, widened_pairs(half_start));
  }
  put(kStartPart, hn::Neg(start));
}

// Note [Outliers]
// A few channels of a transformer are far larger than the others, which lose their digits beside
// them. So a block that has much of its row's size is refined: what its rounding left over is
// rounded too, and meets the same weights again. That is at most three blocks of a row.
constexpr int64_t kMostRefined = 3;

// Of the sum of a row's squared scales, the share from which a block is refined.
inline float refined_share(int64_t blocks) {
  return std::max(0.26F, 4 / static_cast<float>(blocks));
}

// What rounding leaves over of a block, in the chosen lanes.
inline void quantize_remainder(MatrixView from, int64_t rows, int64_t length,
                               hn::Mask<Floats> chosen, float* to) {
  InputBlock block(from, rows, length);
  round_block(block, to);
  const Vector scale = Whole::load(to + (kScalePart * kLanes));
  for (int i = 0; i < kQuantizedBlock; ++i) {
    const IntVector bytes = hn::BitCast(Ints(), Whole::load(to + (i / 4 * kLanes)));
    const IntVector rounded = hn::ShiftRight<24>(hn::ShiftLeftSame(bytes, 24 - (i % 4 * 8)));
    const Vector rest = hn::NegMulAdd(hn::ConvertTo(Floats(), rounded), scale, block.at(i));
    Whole::store(hn::IfThenElseZero(chosen, rest), &block.values[i * kLanes]);
  }
  round_block(block, to);
}

}  // namespace torchrig::detail::HWY_NAMESPACE
