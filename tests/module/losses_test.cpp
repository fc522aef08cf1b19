#include "tests/support/support.h"

namespace {

TEST(LinearCrossEntropy, HasTheLossAndGradientsOfTheWholeLogits) {
  torch::manual_seed(0);
  const std::vector<Tensor> leaves{here::randn({3, 7, 5}).requires_grad_(),
                                   here::randn({11, 5}).requires_grad_(),
                                   here::randn({11}).requires_grad_()};
  for (int i = 0; i < 16; ++i) {
    const rig::CpuTuning tuning({.fast_kernels = i >= 8});
    const rig::LinearCrossEntropyOptions options{
        .bias = leaves[2],
        .reduction = i % 2 == 0 ? at::Reduction::Mean : at::Reduction::Sum,
        .ignore_index = i % 8 < 4 ? -100 : 3,
        .label_smoothing = i / 2 % 2 * 0.2,
        .chunk_rows = 1 + (4 * (i % 8))};
    const Tensor target = here::randint(11, {3, 7}, torch::kLong);
    target[1].fill_(options.ignore_index);
    const Tensor expected = torch::cross_entropy_loss(
        torch::linear(leaves[0], leaves[1], leaves[2]).flatten(0, 1), target.flatten(), {},
        options.reduction, options.ignore_index, options.label_smoothing);
    const Tensor found = rig::linear_cross_entropy(leaves[0], leaves[1], target, options);
    EXPECT_TRUE(close(found, expected, 1e-4)) << i;
    const auto right = torch::autograd::grad({expected * 3}, leaves);
    for (const bool retains : {true, false}) {
      const auto gradients = torch::autograd::grad({found * 3}, leaves, {}, retains);
      for (size_t j = 0; j < leaves.size(); ++j)
        EXPECT_TRUE(close(gradients[j], right[j], 1e-4)) << i;
    }
  }
}

TEST(LinearCrossEntropy, TakesMaskedClassesAndKeepsANaN) {
  const rig::CpuTuning tuning;
  const Tensor weight = torch::randn({37, 5}) * 30;
  const Tensor input = torch::randn({4, 5}, torch::requires_grad());
  const Tensor target = torch::arange(4);
  const Tensor bias = torch::zeros(37);
  bias[20] = -INFINITY;
  const auto loss = [&](int64_t chunk_rows) {
    return rig::linear_cross_entropy(input, weight, target,
                                     {.bias = bias, .chunk_rows = chunk_rows});
  };
  EXPECT_TRUE(close(loss(2), loss(4), 1e-4));
  EXPECT_TRUE(close(torch::autograd::grad({loss(2)}, {input})[0],
                    torch::autograd::grad({loss(4)}, {input})[0], 1e-4));
  for (const float bad : {NAN, INFINITY}) {
    bias[9] = bad;
    EXPECT_TRUE(loss(2).isnan().item<bool>());
  }
}

TEST(LinearCrossEntropy, RefusesWhatItCannotDo) {
  const Tensor input = torch::randn({4, 5}, torch::requires_grad());
  const auto loss_on = [&](const Tensor& target) {
    return rig::linear_cross_entropy(input, torch::randn({6, 5}), target, {.chunk_rows = 3});
  };
  EXPECT_THAT(error_of([&] { loss_on(torch::arange(3)); }), HasSubstr("for each row"));
  for (const bool is_fast : {false, true}) {
    const rig::CpuTuning tuning({.fast_kernels = is_fast});
    EXPECT_THROW(loss_on(torch::arange(4) + 3), c10::IndexError);
  }
  EXPECT_THAT(error_of([&] {
                torch::autograd::grad({loss_on(torch::arange(4))}, {input}, {}, true, true);
              }),
              HasSubstr("gradients of gradients"));
  const Tensor of_none = loss_on(torch::full(4, -100));
  EXPECT_TRUE(of_none.isnan().item<bool>());
  EXPECT_TRUE(same(torch::autograd::grad({of_none}, {input})[0], torch::zeros({4, 5})));
}

TEST(LinearCrossEntropy, UnderAutocastLeavesTheWeightsOtherUsesTheirGradients) {
  const Warnings slow_precision;
  const Tensor input = torch::randn({9, 5});
  const Tensor weight = torch::randn({6, 5}, torch::requires_grad());
  const Tensor target = torch::arange(9) % 6;
  const auto gradient = [&](int64_t chunk_rows) {
    const rig::Autocast autocast(rig::parse_precision("bf16"));
    const Tensor loss =
        rig::linear_cross_entropy(input, weight, target, {.chunk_rows = chunk_rows});
    return torch::autograd::grad({loss + torch::linear(input, weight).mean()}, {weight})[0];
  };
  EXPECT_TRUE(close(gradient(4), gradient(9), 0.02));
}

}  // namespace
