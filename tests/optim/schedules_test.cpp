#include "tests/support/support.h"

namespace {

double halving(int64_t step) {
  return std::pow(0.5, step);
}

std::vector<double> rates_of(const torch::optim::Optimizer& optimizer) {
  std::vector<double> rates;
  for (const auto& group : optimizer.param_groups()) rates.push_back(group.options().get_lr());
  return rates;
}

torch::optim::OptimizerParamGroup group_with_rate(double rate) {
  return {{torch::ones(1).requires_grad_()}, std::make_unique<torch::optim::SGDOptions>(rate)};
}

TEST(LambdaLR, StartsFromTheInitialRateAfterAnotherSchedule) {
  const Tensor weight = torch::ones(1).requires_grad_();
  for (const std::string first : {"LambdaLR", "kept"}) {
    torch::optim::SGD sgd({weight}, 1.0);
    if (first == "kept") rig::keep_initial_lr(sgd);
    first == "LambdaLR" ? rig::LambdaLR(sgd, halving).step()
                        : torch::optim::StepLR(sgd, 1, 0.5).step();
    sgd.param_groups()[0].options().set_lr(0.5);
    const rig::LambdaLR second(sgd, halving, /*steps_done=*/2);
    EXPECT_THAT(rates_of(sgd), ElementsAre(0.25)) << first;
  }
  // An optimizer at the same address, with the same parameters, has no part in that.
  torch::optim::SGD sgd({weight}, 3.0);
  const rig::LambdaLR fresh(sgd, halving);
  EXPECT_THAT(rates_of(sgd), ElementsAre(3));
}

TEST(LambdaLR, RefusesToStartFromRatesThatAStockSchedulerHasChanged) {
  for (const bool wraps : {true, false}) {
    torch::optim::SGD sgd({group_with_rate(1)}, 1.0);
    std::optional<rig::Optimizer> optimizer;
    wraps ? optimizer.emplace(sgd).add_param_group(group_with_rate(2))
          : sgd.add_param_group(group_with_rate(2));
    sgd.param_groups()[0].params()[0].sum().backward();
    sgd.zero_grad();
    torch::optim::StepLR first(sgd, 1, 0.5);
    first.step();
    first.step();
    const std::vector<double> decayed = rates_of(sgd);
    EXPECT_THAT(error_of([&] { return rig::LambdaLR(sgd, halving); }),
                HasSubstr("keep_initial_lr"));
    rig::keep_initial_lr(sgd);
    const rig::LambdaLR second(sgd, halving);
    EXPECT_EQ(rates_of(sgd), decayed);
  }
}

TEST(LambdaLR, TakesGroupsThatAreAddedLater) {
  torch::optim::SGD sgd({torch::ones(1).requires_grad_()}, 1.0);
  rig::Optimizer optimizer(sgd);
  rig::LambdaLR schedule(sgd, halving);
  schedule.step();
  optimizer.add_param_group(group_with_rate(8));
  EXPECT_THAT(rates_of(sgd), ElementsAre(0.5, 4));
  sgd.add_param_group(group_with_rate(16));
  schedule.step();
  EXPECT_THAT(rates_of(sgd), ElementsAre(0.25, 2, 4));
}

TEST(LambdaLR, TheInitialRateOfLbfgsGoesThroughItsState) {
  torch::optim::LBFGS saved({torch::ones(1).requires_grad_()}, 2.0);
  rig::LambdaLR(saved, halving).step();
  torch::optim::LBFGS loaded({torch::ones(1).requires_grad_()}, 7.0);
  rig::Optimizer(loaded).load_state_dict(rig::Optimizer(saved).state_dict());
  const rig::LambdaLR schedule(loaded, halving, 3);
  EXPECT_THAT(rates_of(loaded), ElementsAre(0.25));
}

}  // namespace
