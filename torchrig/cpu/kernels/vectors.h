// Whole and partial vectors. Like each header whose namespace is HWY_NAMESPACE, this has no include
// guard: a source includes it once for each instruction set, after the headers that it builds on.

namespace torchrig::detail::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;

constexpr int kLanes = hn::MaxLanes(Floats());

HWY_INLINE Vector splat(float value) {
  return hn::Set(Floats(), value);
}

struct Whole {
  static HWY_INLINE Vector load(const float* from) { return hn::LoadU(Floats(), from); }
  static HWY_INLINE void store(Vector values, float* to) { hn::StoreU(values, Floats(), to); }
  static HWY_INLINE Vector or_else(Vector values, float /*other*/) { return values; }
};

// The first lanes of a vector. The others are loaded as zeros.
struct Part {
  HWY_INLINE Vector load(const float* from) const { return hn::LoadN(Floats(), from, count); }
  HWY_INLINE void store(Vector values, float* to) const { hn::StoreN(values, Floats(), to, count); }
  HWY_INLINE Vector or_else(Vector values, float other) const {
    return hn::IfThenElse(hn::FirstN(Floats(), count), values, splat(other));
  }

  size_t count;
};

// Calls `visit(first, lanes)` for each vector of `count` floats, with a Whole or a Part.
template <typename Visit>
HWY_INLINE void for_vectors(int64_t count, const Visit& visit) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) visit(i, Whole());
  if (i < count) visit(i, Part{static_cast<size_t>(count - i)});
}

using Quad = hn::FixedTag<float, 4>;

template <typename V>
HWY_INLINE auto add_halves_down_to_four(V values) {
  using Tag = hn::DFromV<V>;
  if constexpr (hn::MaxLanes(Tag()) == 4) {
    return values;
  } else {
    const hn::Half<Tag> half;
    return add_halves_down_to_four(
        hn::Add(hn::LowerHalf(half, values), hn::UpperHalf(half, values)));
  }
}

// The sums of the lanes of four vectors, as a vector of four.
template <typename V>
HWY_INLINE auto sums_of_four(V a, V b, V c, V d) {
  const hn::DFromV<V> tag;
  const V ac = hn::Add(hn::InterleaveLower(tag, a, c), hn::InterleaveUpper(tag, a, c));
  const V bd = hn::Add(hn::InterleaveLower(tag, b, d), hn::InterleaveUpper(tag, b, d));
  return add_halves_down_to_four(
      hn::Add(hn::InterleaveLower(tag, ac, bd), hn::InterleaveUpper(tag, ac, bd)));
}

// A number, since what is prefetched may lie past the matrix, where no pointer may point.
template <typename Element>
HWY_INLINE uintptr_t address(const Element* base, int64_t offset) {
  return reinterpret_cast<uintptr_t>(base) + (offset * sizeof(Element));
}

HWY_INLINE void prefetch(uintptr_t place) {
  __builtin_prefetch(reinterpret_cast<const void*>(place));  // NOLINT(*-int-to-ptr)
}

}  // namespace torchrig::detail::HWY_NAMESPACE
