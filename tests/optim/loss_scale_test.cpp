#include "tests/support/support.h"

namespace {

TEST(LossScale, GradientsThatStayInfiniteLeaveTheWeightsAndWarnOnce) {
  for (const double minimum : {1.0, 0x1p-100}) {
    const Tensor weight = here::ones(2).requires_grad_();
    torch::optim::SGD sgd({weight}, 1.0);
    rig::Optimizer optimizer(
        sgd, {.precision = rig::Precision::Float16, .loss_scale = {.minimum = minimum}});
    const Warnings warnings;
    for (int step = 0; step < 200; ++step) {
      optimizer.zero_grad();
      // The true gradient is 2^160, which a small scale hides until it is taken out again.
      optimizer.scale_loss((weight * 0x1p80 * 0x1p80).sum()).backward();
      optimizer.step();
    }
    EXPECT_EQ(optimizer.loss_scale(), minimum);
    EXPECT_TRUE(same(weight, here::ones(2)));
    EXPECT_THAT(warnings.seen, ElementsAre(HasSubstr("steps were skipped")));
  }
}

}  // namespace
