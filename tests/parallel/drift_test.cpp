#include "tests/support/ranks.h"

namespace {

// Trains with a loose tensor, and an input that needs a gradient. Returns rank 0's warnings.
std::vector<std::string> warnings_of_training(const std::string& loose, bool wraps_optimizer,
                                              const rig::DdpOptions& options = {},
                                              double rate = 0.1) {
  const Warnings warnings;
  const auto net = make_mlp(0);
  const auto model = rig::make_ddp(net, options);
  // Each way has a shape of its own, since a warning comes once for each.
  const Tensor alpha = here::ones(wraps_optimizer ? 3 : 5).requires_grad_();
  nn::ParameterList list;
  list->append(loose == "wrapped" ? alpha : here::ones(1));
  const auto wrapped = rig::make_ddp(list, options);
  auto parameters = net->parameters();
  if (loose != "not trained") parameters.push_back(alpha);
  torch::optim::SGD sgd(parameters, rate);
  rig::Optimizer optimizer(sgd);
  const Tensor x = here::full({1, 8}, rig::World().rank() + 1.0).requires_grad_();
  for (int step = 0; step < 5; ++step) {
    optimizer.zero_grad();
    const Tensor output = model(x).sum();
    (output * alpha.detach()).sum().backward();
    (output.detach() * alpha).sum().backward();  // As in SAC, this reaches no model.
    wraps_optimizer ? optimizer.step() : static_cast<void>(sgd.step());
    if (!here::is_cpu()) output.item();  // A device's comparison is read once it has arrived.
  }
  if (loose == "wrapped") {
    EXPECT_TRUE(same_on_all_ranks(alpha));
  }
  return warnings.seen;
}

void expect_on_rank_zero(const std::vector<std::string>& warnings, const std::string& text) {
  if (rig::World().rank() == 0) {
    EXPECT_THAT(warnings, ElementsAre(HasSubstr(text)));
  } else {
    EXPECT_THAT(warnings, IsEmpty());
  }
}

TEST(Drift, ATrainedTensorOutsideAnyWrapperIsNamedOnce) {
  for (const bool wraps_optimizer : {true, false}) {
    EXPECT_THAT(warnings_of_training("wrapped", wraps_optimizer), IsEmpty());
    EXPECT_THAT(warnings_of_training("not trained", wraps_optimizer), IsEmpty());
    EXPECT_THAT(warnings_of_training("loose", wraps_optimizer, {.warn_of_drift = false}),
                IsEmpty());
    expect_on_rank_zero(warnings_of_training("loose", wraps_optimizer),
                        wraps_optimizer ? "shape [3]" : "shape [5]");
  }
}

TEST(Drift, ALayerThatCameLaterIsNamedAndWrappingAgainMendsIt) {
  const Warnings warnings;
  auto net = make_mlp(0);
  auto model = rig::make_ddp(net);
  const auto late = here::placed(nn::Linear(2, 7));
  net->push_back(late);
  torch::optim::SGD sgd(net->parameters(), 0.1);
  rig::Optimizer optimizer(sgd);
  for (const bool wraps_again : {false, true}) {
    if (wraps_again) model = rig::make_ddp(net);
    model(here::full({1, 8}, rig::World().rank() + 1.0)).sum().backward();
    optimizer.step();
    EXPECT_EQ(static_cast<bool>(same_on_all_ranks(late->weight)), wraps_again);
  }
  expect_on_rank_zero(warnings.seen, "shape [7, 2]");
}

TEST(Drift, AStepAfterPassesUnderNoSyncAloneIsNamed) {
  const Warnings warnings;
  const auto net = make_mlp(0);
  const auto model = rig::make_ddp(net);
  torch::optim::SGD sgd(net->parameters(), 0.1);
  rig::Optimizer optimizer(sgd);
  const auto loss_of = [&](int part) {
    if (part == 1) throw rig::Error("out of memory");
    return model(here::ones({1, 8})).sum();
  };
  EXPECT_THROW(rig::accumulate_gradients(model, optimizer, std::array{0, 1}, loss_of), rig::Error);
  optimizer.step();
  expect_on_rank_zero(warnings.seen, "never averaged");
}

TEST(Drift, WeightsThatStepDifferentlyAreNamedOnce) {
  expect_on_rank_zero(
      warnings_of_training("not trained", false, {}, 0.1 * (rig::World().rank() + 1)),
      "\"0.weight\" differs");
}

}  // namespace
