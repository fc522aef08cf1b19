// The gradients of element-wise chains, and of cross-entropy.

namespace torchrig::detail::HWY_NAMESPACE {

// The slope of x * sigmoid(u), given x times the slope of u.
HWY_INLINE Vector gated_slope(Vector u, Vector x_by_slope) {
  const Vector gate = times_sigmoid(splat(1), u);
  return hn::MulAdd(hn::NegMulAdd(gate, gate, gate), x_by_slope, gate);
}

HWY_INLINE Vector gelu_slope(Vector x) {
  const Vector density = exponential(hn::Mul(hn::Mul(x, x), splat(-0.5F)));
  return hn::MulAdd(hn::Mul(x, splat(std::numbers::inv_sqrtpi / std::numbers::sqrt2)), density,
                    normal_distribution(x));
}

HWY_INLINE Vector gelu_tanh_slope(Vector x) {
  const Vector square = hn::Mul(x, x);
  return gated_slope(hn::Mul(x, polynomial(square, kGeluLinear, kGeluCubic)),
                     hn::Mul(x, polynomial(square, kGeluLinear, 3 * kGeluCubic)));
}

constexpr bool slope_reads_result(ElementFunction function) {
  using enum ElementFunction;
  return function == kSigmoid || function == kTanh || function == kSqrt || function == kRsqrt ||
         function == kDivide;
}

// Calls `use` with the derivative by one operand, as a function of both operands and the result.
template <typename Use>
HWY_INLINE void with_slope(const Activation& activation, bool by_second, const Use& use) {
  using enum ElementFunction;
  const float sign = by_second && activation.function == kSubtract ? -1 : 1;
  const Vector constant = splat(activation.function == kAffine ? activation.a : sign);
#define TORCHRIG_SLOPE(slope)                                                                   \
  use([=]([[maybe_unused]] Vector x, [[maybe_unused]] Vector y, [[maybe_unused]] Vector result) \
          HWY_ATTR { return slope; })
  switch (activation.function) {
    case kSigmoid:
      return TORCHRIG_SLOPE(hn::NegMulAdd(result, result, result));
    case kSilu:
      return TORCHRIG_SLOPE(gated_slope(x, x));
    case kTanh:
      return TORCHRIG_SLOPE(hn::NegMulAdd(result, result, splat(1)));
    case kGelu:
      return TORCHRIG_SLOPE(gelu_slope(x));
    case kGeluTanh:
      return TORCHRIG_SLOPE(gelu_tanh_slope(x));
    case kSqrt:
      return TORCHRIG_SLOPE(hn::Div(splat(0.5F), result));
    case kRsqrt:
      return TORCHRIG_SLOPE(hn::Mul(hn::Mul(result, result), hn::Mul(result, splat(-0.5F))));
    case kMultiply:
      return by_second ? TORCHRIG_SLOPE(x) : TORCHRIG_SLOPE(y);
    case kDivide:
      return by_second ? TORCHRIG_SLOPE(hn::Neg(hn::Div(result, y)))
                       : TORCHRIG_SLOPE(hn::Div(splat(1), y));
    default:
      return TORCHRIG_SLOPE(constant);
  }
#undef TORCHRIG_SLOPE
}

// Makes the steps' results again, and goes back through them, for a block that stays in the cache.
inline void chain_gradients_of(const ChainGradients& chain, Range block, float* scratch) {
  constexpr size_t kMostOperands = kMostChainInputs + kMostChainSteps;
  const int64_t count = block.size();
  const auto new_slot = [&] {
    return std::exchange(scratch, scratch + padded(count, kLineFloats));
  };
  std::array<const float*, kMostOperands> values{};
  std::array<float*, kMostOperands> sums{};
  std::array<bool, kMostOperands> has_term{};
  size_t next = 0;
  for (; next < chain.inputs.size(); ++next) {
    values[next] = chain.inputs[next] + block.begin;
    sums[next] = chain.of_inputs[next] != nullptr ? chain.of_inputs[next] + block.begin : nullptr;
  }
  for (const ChainStep& step : chain.steps) {
    const bool is_last = &step == &chain.steps.back();
    float* const result = new_slot();
    if (!is_last || slope_reads_result(step.activation.function))
      run_step(step.activation, values[step.first], values[step.second], count, result);
    values[next] = result;
    sums[next++] =
        sums[step.first] != nullptr || sums[step.second] != nullptr ? new_slot() : nullptr;
  }
  for (const ChainStep& step : std::views::reverse(chain.steps)) {
    const float* const result = values[--next];
    const float* const given =
        &step == &chain.steps.back() ? chain.of_result + block.begin : sums[next];
    const float* const x = values[step.first];
    const float* const y = values[step.second];
    for (int side = 0; side < (step.activation.function >= ElementFunction::kAdd ? 2 : 1); ++side) {
      const uint8_t operand = side == 0 ? step.first : step.second;
      float* const sum = sums[operand];
      if (sum == nullptr) continue;
      const bool adds = std::exchange(has_term[operand], true);
      with_slope(step.activation, side == 1, [=](const auto& slope) HWY_ATTR {
        for_vectors(count, [=](int64_t i, auto lanes) HWY_ATTR {
          lanes.store(
              hn::MulAdd(slope(lanes.load(x + i), lanes.load(y + i), lanes.load(result + i)),
                         lanes.load(given + i), adds ? lanes.load(sum + i) : splat(0)),
              sum + i);
        });
      });
    }
  }
}

inline void chain_gradients(const ChainGradients& chain) {
  constexpr int64_t kBlock = 256;
  in_parallel(chain.count * kElementTerms * std::ssize(chain.steps), [&](Portion portion) HWY_ATTR {
    const Scratch scratch(2 * kMostChainSteps * kBlock);
    const Range own = portion.of(chain.count, kBlock);
    for (int64_t first = own.begin; first < own.end; first += kBlock)
      chain_gradients_of(chain, {first, std::min(first + kBlock, own.end)}, scratch.data());
  });
}

inline void cross_entropy(const CrossEntropyRows& all) {
  const int64_t count = all.classes;
  in_parallel(all.rows * count * kElementTerms, [&](Portion portion) HWY_ATTR {
    const Range rows = portion.of(all.rows);
    for (int64_t r = rows.begin; r < rows.end; ++r) {
      float* const row = all.logits + (r * count);
      const bool counts = all.targets[r] != all.ignored;
      const int64_t target = counts ? all.targets[r] : 0;
      Vector highest = splat(-INFINITY);
      for_vectors(count, [&](int64_t i, auto lanes) HWY_ATTR {
        highest = at_least(highest, lanes.or_else(lanes.load(row + i), -INFINITY));
      });
      const float top = hn::ReduceMax(Floats(), highest);
      const auto lowered = [top](Vector x) HWY_ATTR { return hn::Sub(x, splat(top)); };
      float loss = (1 - all.smoothing) * (top - row[target]);
      if (all.smoothing > 0) loss -= all.smoothing * mean_of(row, count, lowered);
      for_vectors(count, [&](int64_t i, auto lanes) HWY_ATTR {
        lanes.store(exponential(lowered(lanes.load(row + i))), row + i);
      });
      const auto sum = static_cast<float>(sum_of(row, count, [](Vector x) HWY_ATTR { return x; }));
      const float share = counts ? 1 : 0;
      const Vector factor = splat(share / sum);
      const Vector even = splat(share * all.smoothing / static_cast<float>(count));
      for_vectors(count, [&](int64_t i, auto lanes) HWY_ATTR {
        lanes.store(hn::MulSub(lanes.load(row + i), factor, even), row + i);
      });
      row[target] -= share * (1 - all.smoothing);
      all.losses[r] = counts ? loss + std::log(sum) : 0;
    }
  });
}

}  // namespace torchrig::detail::HWY_NAMESPACE
