// The element-wise functions. Each keeps a NaN.

namespace torchrig::detail::HWY_NAMESPACE {

// Given a NaN, x86 returns the second operand, and NEON the number.
HWY_INLINE Vector at_least(Vector x, Vector low) {
  return HWY_ARCH_X86 ? hn::Max(low, x) : hn::IfThenElse(hn::Lt(x, low), low, x);
}

HWY_INLINE Vector at_most(Vector x, Vector high) {
  return HWY_ARCH_X86 ? hn::Min(high, x) : hn::IfThenElse(hn::Gt(x, high), high, x);
}

template <typename... Higher>
HWY_INLINE Vector polynomial(Vector x, float constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return splat(constant);
  } else {
    return hn::MulAdd(polynomial(x, higher...), x, splat(constant));
  }
}

// For x up to 88. It is 0 from -88 down. Highway's own takes twice as long, and turns NaN into 0.
HWY_INLINE Vector exponential(Vector x) {
  x = at_least(x, splat(-88));
  // Adding this leaves the nearest whole number in the low bits, with the bias of an exponent.
  const Vector rounder = splat(0x1.8p23F + 127);
  const Vector shifted = hn::MulAdd(x, splat(std::numbers::log2e_v<float>), rounder);
  const Vector n = hn::Sub(shifted, rounder);
  x = hn::NegMulAdd(n, splat(0x1.62ep-1F), x);
  x = hn::NegMulAdd(n, splat(std::numbers::ln2 - 0x1.62ep-1), x);
  const auto power = hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<Floats>(), shifted));
  return hn::Mul(polynomial(x, 1, 1, 1.F / 2, 1.F / 6, 1.F / 24, 1.F / 120, 1.F / 720),
                 hn::BitCast(Floats(), power));
}

// factor * sigmoid(x). At 89 the exponent's bits are those of infinity.
HWY_INLINE Vector times_sigmoid(Vector factor, Vector x) {
  return hn::Div(factor, hn::Add(splat(1), exponential(at_most(hn::Neg(x), splat(89)))));
}

HWY_INLINE Vector hyperbolic_tangent(Vector x) {
  const Vector near_zero =
      hn::Mul(x, polynomial(hn::Mul(x, x), 1, -1.F / 3, 2.F / 15, -17.F / 315, 62.F / 2835));
  return hn::IfThenElse(hn::Lt(hn::Abs(x), splat(0.3F)), near_zero,
                        hn::Sub(times_sigmoid(splat(2), hn::Add(x, x)), splat(1)));
}

HWY_INLINE Vector hard_sigmoid(Vector x) {
  return at_most(at_least(hn::MulAdd(x, splat(1.F / 6), splat(0.5F)), splat(0)), splat(1));
}

// By formula 7.1.28 of Abramowitz and Stegun, erfc(z) is within 3e-7 of p(z)^-16.
HWY_INLINE Vector normal_distribution(Vector x) {
  const Vector z = hn::Mul(hn::Abs(x), splat(std::numbers::sqrt2 / 2));
  Vector p = polynomial(z, 1, 0.0705230784F, 0.0422820123F, 0.0092705272F, 0.0001520143F,
                        0.0002765672F, 0.0000430638F);
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) p = hn::Mul(p, p);
  const Vector tail = hn::Div(splat(0.5F), p);
  return hn::IfNegativeThenElse(x, tail, hn::Sub(splat(1), tail));
}

// In GELU's approximation, tanh(u) + 1 is 2 sigmoid(2u). The first is 2 sqrt(2 / pi).
constexpr float kGeluLinear = 1.59576912F;
constexpr float kGeluCubic = kGeluLinear * 0.044715F;

// Calls `use` with the function, which takes two vectors. Most ignore the second.
template <typename Use>
HWY_INLINE void with_function(const Activation& activation, const Use& use) {
  using enum ElementFunction;
  const Vector a = splat(activation.a);
  const Vector b = splat(activation.b);
#define TORCHRIG_CASE(name, result) \
  case name:                        \
    return use([=](Vector x, [[maybe_unused]] Vector y) HWY_ATTR { return result; })
  switch (activation.function) {
    TORCHRIG_CASE(kIdentity, x);
    TORCHRIG_CASE(kAffine, hn::MulAdd(x, a, b));
    TORCHRIG_CASE(kClamp, at_most(at_least(x, a), b));
    TORCHRIG_CASE(kLeakyRelu, hn::IfNegativeThenElse(x, hn::Mul(x, a), x));
    TORCHRIG_CASE(kElu, hn::IfNegativeThenElse(x, hn::MulSub(exponential(x), a, a), x));
    TORCHRIG_CASE(kHardSigmoid, hard_sigmoid(x));
    TORCHRIG_CASE(kHardSwish, hn::Mul(x, hard_sigmoid(x)));
    TORCHRIG_CASE(kSigmoid, times_sigmoid(splat(1), x));
    TORCHRIG_CASE(kSilu, times_sigmoid(x, x));
    TORCHRIG_CASE(kTanh, hyperbolic_tangent(x));
    TORCHRIG_CASE(kGelu, hn::Mul(x, normal_distribution(x)));
    TORCHRIG_CASE(kGeluTanh,
                  times_sigmoid(x, hn::Mul(x, polynomial(hn::Mul(x, x), kGeluLinear, kGeluCubic))));
    TORCHRIG_CASE(kAbs, hn::Abs(x));
    TORCHRIG_CASE(kSqrt, hn::Sqrt(x));
    TORCHRIG_CASE(kRsqrt, hn::Div(splat(1), hn::Sqrt(x)));
    TORCHRIG_CASE(kAdd, hn::Add(x, y));
    TORCHRIG_CASE(kSubtract, hn::Sub(x, y));
    TORCHRIG_CASE(kMultiply, hn::Mul(x, y));
    TORCHRIG_CASE(kDivide, hn::Div(x, y));
  }
#undef TORCHRIG_CASE
}

}  // namespace torchrig::detail::HWY_NAMESPACE
