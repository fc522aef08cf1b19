#include <random>

#include "tests/cpu/tuned.h"
#include "torchrig/cpu/processor.h"

namespace {

struct Convolution {
  std::vector<Tensor> gradients(torch::Dtype dtype) const {
    const auto [of_input, of_weight, of_bias] = torch::convolution_backward(
        gradient.to(dtype), input.to(dtype), weight.to(dtype), weight.size(0), {stride, stride},
        {1, 1}, {1, 1}, false, {0, 0}, 1, wanted);
    return {wanted[0] ? of_input : Tensor(), wanted[1] ? of_weight : Tensor(),
            wanted[2] ? of_bias : Tensor()};
  }

  Tensor input;
  Tensor weight;
  Tensor gradient;
  int64_t stride = 1;
  std::array<bool, 3> wanted = {true, true, true};
};

TEST(ConvolutionGradients, AgreeWithFloat64AndHaveLibTorchsLayout) {
  const Threads few(2);
  std::mt19937 random(5);
  torch::manual_seed(5);
  const auto size = [&](int64_t least, int64_t most) -> int64_t {
    return least + (random() % (most - least + 1));
  };
  const auto images = [&](int64_t count, int64_t channels, int64_t height, int64_t width) {
    if (random() % 4 == 0) return torch::randn({count, channels, height, width + 1}).slice(3, 1);
    return torch::randn({count, channels, height, width})
        .contiguous(random() % 2 == 0 ? at::MemoryFormat::ChannelsLast
                                      : at::MemoryFormat::Contiguous);
  };
  int ours = 0;
  for (int trial = 0; trial < 40; ++trial) {
    const int64_t count = size(2, 6);
    const int64_t ins = trial % 10 == 9 ? 67 : 8 * size(8, 11);
    const int64_t outs = trial % 4 == 3 ? 136 : 8 * size(8, 11);
    const int64_t height = size(4, 19);
    const int64_t width = size(4, 19);
    const int64_t stride = trial % 10 == 4 ? 2 : 1;
    const Convolution c{images(count, ins, height, width),
                        images(outs, ins, 3, 3),
                        images(count, outs, (height - 1) / stride + 1, (width - 1) / stride + 1),
                        stride,
                        {trial % 5 != 1, trial % 5 != 2, trial % 2 == 0}};
    const auto exact = c.gradients(torch::kDouble);
    const auto stock = c.gradients(torch::kFloat);
    const auto fast = tuned([&] { return c.gradients(torch::kFloat); });
    for (size_t i = 0; i < 3; ++i) {
      if (!c.wanted[i]) continue;
      EXPECT_LT(((fast[i] - exact[i]).abs().max() / exact[i].abs().max()).item<double>(), 1e-5)
          << "trial " << trial << ", gradient " << i;
      EXPECT_EQ(fast[i].strides(), stock[i].strides()) << "trial " << trial << ", gradient " << i;
    }
    const size_t first = c.wanted[0] ? 0 : 1;
    ours += fast[first].equal(stock[first]) ? 0 : 1;
  }
  EXPECT_EQ(ours > 15, rig::detail::instruction_set().has_value());
}

TEST(ConvolutionGradients, AreNotFiniteWhereLibTorchsAreNot) {
  const Threads few(2);
  const Convolution c{torch::randn({2, 64, 12, 12}), torch::randn({64, 64, 3, 3}),
                      torch::randn({2, 64, 12, 12})};
  c.gradient[1][7][5][5] = INFINITY;
  const auto stock = c.gradients(torch::kFloat);
  const auto fast = tuned([&] { return c.gradients(torch::kFloat); });
  for (size_t i = 0; i < 3; ++i)
    EXPECT_FALSE(fast[i].isfinite().logical_and(~stock[i].isfinite()).any().item<bool>()) << i;
  EXPECT_TRUE(fast[0][0].isfinite().all().item<bool>());
}

}  // namespace
