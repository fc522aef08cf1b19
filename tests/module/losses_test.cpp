#include "tests/support/support.h"

namespace {

TEST(LinearCrossEntropy, HasTheLossAndGradientsOfTheWholeLogits) {
  torch::manual_seed(0);
  const std::vector<Tensor> leaves{torch::randn({3, 7, 5}, torch::requires_grad()),
                                   torch::randn({11, 5}, torch::requires_grad()),
                                   torch::randn(11, torch::requires_grad())};
  for (int i = 0; i < 8; ++i) {
    const rig::LinearCrossEntropyOptions options{
        .bias = leaves[2],
        .reduction = i % 2 == 0 ? at::Reduction::Mean : at::Reduction::Sum,
        .ignore_index = i < 4 ? -100 : 3,
        .label_smoothing = i / 2 % 2 * 0.2,
        .chunk_rows = 1 + (4 * i)};
    const Tensor target = torch::randint(11, {3, 7}, torch::kLong);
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

TEST(LinearCrossEntropy, RefusesWhatItCannotDo) {
  const Tensor input = torch::randn({4, 5}, torch::requires_grad());
  const Tensor weight = torch::randn({6, 5});
  const Tensor target = torch::arange(4);
  EXPECT_THAT(error_of([&] { rig::linear_cross_entropy(input, weight, torch::arange(3)); }),
              HasSubstr("for each row"));
  EXPECT_THROW(rig::linear_cross_entropy(input, weight, target + 3), c10::IndexError);
  const Tensor loss = rig::linear_cross_entropy(input, weight, target);
  EXPECT_THAT(error_of([&] { torch::autograd::grad({loss}, {input}, {}, true, true); }),
              HasSubstr("gradients of gradients"));
  const Tensor of_none = rig::linear_cross_entropy(input, weight, torch::full(4, -100));
  EXPECT_TRUE(of_none.isnan().item<bool>());
  EXPECT_TRUE(same(torch::autograd::grad({of_none}, {input})[0], torch::zeros({4, 5})));
}

}  // namespace
