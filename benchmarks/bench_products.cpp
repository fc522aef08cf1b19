// The measurements of bench_products.py: bench products layers|sweep|convolutions.
//
// Both sides take turns call by call, on weights that are out of cache, as in a model.

#include <iostream>
#include <random>

#include <nlohmann/json.hpp>
#include <torch/torch.h>
#include <torchrig/torchrig.h>

#include "benchmarks/measure.h"
#include "benchmarks/sides.h"
#include "torchrig/cpu/processor.h"

namespace bench_products {

namespace {

using nlohmann::json;
using torch::Tensor;

constexpr int64_t kPoolFloats = 96 << 20;

// Hands out matrices from all over 384 MiB, so that each has left the caches before its next use.
class ColdWeights {
 public:
  Tensor next(int64_t rows, int64_t columns) {
    if (offset_ + (rows * columns) > kPoolFloats) offset_ = 0;
    const int64_t start = std::exchange(offset_, (offset_ + (rows * columns) + 15) / 16 * 16);
    return pool_.narrow(0, start, rows * columns).view({rows, columns});
  }

 private:
  Tensor pool_ = torch::randn(1 << 20).repeat(kPoolFloats >> 20);
  int64_t offset_ = 0;
};

using Floats4 [[gnu::vector_size(16)]] = float;
using Floats8 [[gnu::vector_size(32)]] = float;
using Floats16 [[gnu::vector_size(64)]] = float;

// The processor's peak, as sums that stay in registers and wait for nothing.
template <typename Vector>
__attribute__((always_inline, optimize("O2", "fp-contract=fast"))) inline double
multiply_in_registers(int64_t rounds) {
  constexpr int kLanes = sizeof(Vector) / sizeof(float);
  volatile float opaque = 0.5;
  const Vector factor = Vector{} + opaque;
  Vector sums[12];
#pragma GCC unroll 12
  for (Vector& sum : sums) sum = Vector{} + opaque;
  for (int64_t i = 0; i < rounds; ++i) {
#pragma GCC unroll 12
    for (Vector& sum : sums) sum = sum * factor + factor;
  }
#pragma GCC unroll 12
  for (const Vector& sum : sums) opaque = sum[0] + sum[kLanes - 1];
  return 24.0 * kLanes * static_cast<double>(rounds);
}

#ifdef __x86_64__
__attribute__((target("avx2,fma"), optimize("O2", "fp-contract=fast"))) double on_avx2(int64_t n) {
  return multiply_in_registers<Floats8>(n);
}
__attribute__((target("avx512f"), optimize("O2", "fp-contract=fast"))) double on_avx512(int64_t n) {
  return multiply_in_registers<Floats16>(n);
}
#endif
__attribute__((optimize("O2", "fp-contract=fast"))) double on_any(int64_t n) {
  return multiply_in_registers<Floats4>(n);
}

// Runs about `flops` at the peak, and returns the time that they took or would have taken.
double milliseconds_at_peak(double flops) {
  auto* loop = &on_any;
#ifdef __x86_64__
  if (rig::detail::instruction_set() == rig::detail::InstructionSet::kAvx2) loop = &on_avx2;
  if (rig::detail::instruction_set() == rig::detail::InstructionSet::kAvx512) loop = &on_avx512;
#endif
  double done = 0;
  const double time = milliseconds([&] { done = loop(static_cast<int64_t>(flops / 1000) + 1); });
  return time * flops / done;
}

// The mean milliseconds of each side, after a turn to warm up.
json in_turns(const std::map<std::string, std::function<double()>>& sides, double budget) {
  for (const auto& side : sides) side.second();
  std::map<std::string, double> sums;
  int turns = 0;
  double spent = 0;
  for (; turns < 2 || spent < budget; ++turns) {
    spent += milliseconds([&] {
      for (const auto& [name, side] : sides) sums[name] += side();
    });
  }
  for (auto& entry : sums) entry.second /= turns;
  return sums;
}

std::function<double()> timed(bool ours, std::function<void()> work) {
  return [ours, work = std::move(work)] {
    const rig::CpuTuning tuning({.fast_kernels = ours});
    return milliseconds(work);
  };
}

// The forward product, dX and dW of a linear layer.
json layer(ColdWeights& weights, int64_t rows, int64_t in, int64_t out) {
  const Tensor x = torch::randn({rows, in});
  const Tensor dy = torch::randn({rows, out});
  const auto products = [&] {
    x.mm(weights.next(out, in).t());
    dy.mm(weights.next(out, in));
    Tensor dw = weights.next(out, in);
    torch::mm_out(dw, dy.t(), x);
  };
  const auto memory = [&] {
    weights.next(out, in).sum();
    weights.next(out, in).sum();
    weights.next(out, in).fill_(1);
  };
  const auto flops = static_cast<double>(6 * rows * in * out);
  json result = in_turns({{"ours", timed(true, products)},
                          {"stock", timed(false, products)},
                          {"memory", timed(false, memory)},
                          {"peak", [&] { return milliseconds_at_peak(flops); }}},
                         300);
  result["flops"] = flops;
  result["shape"] = {rows, in, out};
  return result;
}

json layers(ColdWeights& weights) {
  json results;
  for (const auto& [in, out] : {std::pair(768, 3072), {3072, 768}, {2048, 2048}, {768, 50257}}) {
    for (const int64_t rows : {16, 32, 64, 128}) results.push_back(layer(weights, rows, in, out));
  }
  return results;
}

// Sizes from 1 to 600 rows and from 8 to 4,096 features, half of them odd, in each product of a
// layer. Small weights stay in cache, as they do in a small model.
json sweep(ColdWeights& weights) {
  std::mt19937 random(1);
  const auto size = [&](double least, double most) {
    const auto drawn = std::llround(least * std::pow(most / least, random() / 4294967296.0));
    return random() % 2 == 0 || drawn < 16 ? drawn : drawn / 16 * 16;
  };
  json results;
  while (results.size() < 200) {
    const int64_t rows = size(1, 600);
    const int64_t least = results.size() % 4 == 0 ? 8 : 100;
    const int64_t in = size(least, 4096);
    const int64_t out = size(least, 4096);
    const Tensor x = torch::randn({rows, in});
    const Tensor dy = torch::randn({rows, out});
    const Tensor warm = weights.next(out, in);
    const auto weight = [&] { return in * out < 1 << 18 ? warm : weights.next(out, in); };
    Tensor dw;
    const std::array<std::pair<const char*, std::function<void()>>, 3> kinds{
        {{"forward", [&] { x.mm(weight().t()); }},
         {"dX", [&] { dy.mm(weight()); }},
         {"dW", [&] { torch::mm_out(dw = weight(), dy.t(), x); }}}};
    const auto& [kind, product] = kinds[results.size() % 3];
    json result = in_turns({{"ours", timed(true, product)}, {"stock", timed(false, product)}}, 30);
    result["shape"] = {rows, in, out};
    result["kind"] = kind;
    results.push_back(result);
  }
  return results;
}

// Both gradients of a 3 by 3 convolution, in both layouts, from the least sizes that are ours on.
json convolutions() {
  json results;
  for (const auto format : {at::MemoryFormat::Contiguous, at::MemoryFormat::ChannelsLast}) {
    for (const auto& [batch, channels, side] : {std::tuple(1, 64, 16),
                                                {32, 64, 32},
                                                {8, 64, 56},
                                                {1, 128, 28},
                                                {1, 256, 16},
                                                {8, 256, 14},
                                                {1, 512, 16},
                                                {8, 512, 7}}) {
      const Tensor x = torch::randn({batch, channels, side, side}).contiguous(format);
      const Tensor weight = torch::randn({channels, channels, 3, 3}).contiguous(format);
      const auto backward = [&] {
        torch::convolution_backward(x, x, weight, {}, {1, 1}, {1, 1}, {1, 1}, false, {0, 0}, 1,
                                    {true, true, false});
      };
      json result =
          in_turns({{"ours", timed(true, backward)}, {"stock", timed(false, backward)}}, 50);
      result["shape"] = {batch, channels, side, side};
      result["kind"] = c10::str(format);
      results.push_back(result);
    }
  }
  return results;
}

}  // namespace

int run(char** argv) {
  const rig::CpuTuning memory({.fast_kernels = false});
  const c10::InferenceMode plain;
  ColdWeights weights;
  const std::string part = argv[1];
  const json cases = part == "layers"  ? layers(weights)
                     : part == "sweep" ? sweep(weights)
                                       : convolutions();
  std::cout << json{{"cases", cases}} << '\n';
  return 0;
}

}  // namespace bench_products
