// Averages of the weights, and float32 master weights.

#include "tests/support/support.h"

namespace {

TEST(Ema, StartsFromTheWeightsAveragesFloatsAndCopiesIntegers) {
  Bag net;
  const Tensor weight = net.parameter("weight", here::full(2, 8.0)).detach();
  const Tensor mean = net.register_buffer("mean", here::full(2, 4.0));
  const Tensor count = net.register_buffer("count", here::zeros(1, torch::kLong));
  rig::Ema ema(net, 0.75);
  const auto averages = rig::state_dict(ema.averages());
  weight.fill_(16);
  mean.zero_();
  count.fill_(7);
  EXPECT_TRUE(same(averages["weight"], here::full(2, 8.0)));
  ema.update();
  EXPECT_TRUE(same(averages["weight"], here::full(2, 10.0)));
  EXPECT_TRUE(same(averages["mean"], here::full(2, 3.0)));
  EXPECT_TRUE(same(averages["count"], count));
  ema.set_decay(0.5);
  ema.update();
  EXPECT_TRUE(same(averages["weight"], here::full(2, 13.0)));
  ema.reset();
  EXPECT_TRUE(same_state(net, ema.averages()));
  for (const double decay : {-0.1, 1.5, double{NAN}})
    EXPECT_THAT(error_of([&] { ema.set_decay(decay); }), HasSubstr("from 0 to 1"));
}

TEST(Ema, AddsUpChangesTooSmallForBFloat16) {
  Bag net;
  const Tensor weight = net.parameter("weight", here::ones(3, torch::kBFloat16)).detach();
  rig::Ema ema(net, 0.999);
  weight.fill_(2);
  for (int step = 0; step < 100; ++step) ema.update();
  const Tensor expected = here::full(3, 2 - std::pow(0.999, 100));
  EXPECT_TRUE(close(rig::state_dict(ema.averages())["weight"], expected));
  const auto applied = ema.apply();
  EXPECT_TRUE(same(weight, expected.to(torch::kBFloat16)));
}

TEST(Ema, KeepsTheInfinitiesOfAMask) {
  Bag net;
  const Tensor expected = here::full({3, 3}, -INFINITY).triu(1);
  const Tensor mask = net.register_buffer("mask", expected.clone());
  rig::Ema ema(net, 0.9);
  ema.update();
  const auto applied = ema.apply();
  EXPECT_TRUE(same(mask, expected));
}

TEST(Ema, AppliesToTiedWeightsAndPutsTheModulesOwnBackAfterAnException) {
  LanguageModel net;
  rig::tie(net, "head.weight", "embed.weight");
  const Tensor weight = net->embed->weight.detach().zero_();
  rig::Ema ema(net, 0.5);
  weight.fill_(4);
  ema.update();
  EXPECT_EQ(rig::find_ties(ema.averages()).size(), 1);
  const auto evaluate = [&] {
    const auto applied = ema.apply();
    EXPECT_TRUE(ema.is_applied());
    EXPECT_TRUE(same(net->head->weight, here::full({10, 4}, 2.0)));
    ema.update();
  };
  EXPECT_THAT(error_of(evaluate), HasSubstr("End the scope"));
  EXPECT_FALSE(ema.is_applied());
  EXPECT_TRUE(same(net->head->weight, here::full({10, 4}, 4.0)));
  EXPECT_TRUE(net->head->weight.requires_grad());
  EXPECT_TRUE(net->head->weight.is_alias_of(weight));

  net->register_buffer("late", here::ones(1));
  EXPECT_THAT(error_of([&] { ema.update(); }), HasSubstr("names or ties have changed"));
}

TEST(Ema, OfOnlyTheTrainableLeavesTheRestAlone) {
  const auto net = make_script(0);
  const auto own = rig::state_dict(net);
  net.attr("bias").toTensor().requires_grad_(false);
  rig::Ema ema(net, 1, rig::Only::Trainable);
  EXPECT_THAT(rig::state_dict(ema.averages()).keys(), ElementsAre("weight"));
  for (const auto& item : own) item->detach().zero_();
  ema.update();
  const auto applied = ema.apply();
  EXPECT_TRUE(same(own["weight"], rig::state_dict(make_script(0))["weight"]));
  EXPECT_TRUE(same(own["bias"] + own["offset"], here::zeros(2)));
}

TEST(Ema, CannotBeSavedWhileItIsApplied) {
  const TempFolder folder;
  auto net = make_mlp(0);
  rig::Ema ema(net, 0.5);
  rig::Checkpoints checkpoints(folder / "run", net, ema);
  const auto applied = ema.apply();
  EXPECT_THAT(error_of([&] { checkpoints.save(); }), HasSubstr("End the scope of apply()"));
  EXPECT_THAT(rig::list_checkpoints(folder / "run"), IsEmpty());
}

Tensor first_master_of(const rig::Optimizer& optimizer) {
  const c10::IValue masters = optimizer.state_dict().toGenericDict().at("master_weights");
  return masters.toGenericDict().at(0).toTensor();
}

template <typename Stock, typename Options>
void expect_masters_like_float32(const Options& options, bool fused) {
  here::manual_seed(0);
  const Tensor narrow = here::randn({5, 7}, torch::kBFloat16).requires_grad_();
  const Tensor wide = narrow.detach().to(torch::kFloat).requires_grad_();
  Stock stock(std::vector{narrow}, options);
  Stock reference(std::vector{wide}, options);
  rig::Optimizer optimizer(stock, {.fused = fused, .master_weights = true});
  for (int step = 0; step < 10; ++step) {
    narrow.mutable_grad() = here::randn({5, 7}, torch::kBFloat16);
    wide.mutable_grad() = narrow.grad().to(torch::kFloat);
    optimizer.step();
    reference.step();
  }
  EXPECT_TRUE(close(first_master_of(optimizer), wide)) << optimizer;
  EXPECT_TRUE(same(narrow, first_master_of(optimizer).to(torch::kBFloat16))) << optimizer;
  EXPECT_TRUE(stock.param_groups()[0].params()[0].is_same(narrow));
}

TEST(MasterWeights, EqualAFloat32RunWithTheSameGradients) {
  namespace stock = torch::optim;
  for (const bool fused : {true, false}) {
    expect_masters_like_float32<stock::AdamW>(stock::AdamWOptions(1e-3).amsgrad(true), fused);
    expect_masters_like_float32<stock::SGD>(stock::SGDOptions(1e-3).momentum(0.9), fused);
    expect_masters_like_float32<stock::Adagrad>(stock::AdagradOptions(1e-3), fused);
    expect_masters_like_float32<stock::RMSprop>(stock::RMSpropOptions(1e-3), fused);
  }
}

TEST(MasterWeights, FollowAWriteToTheParameterAndGoThroughAStateDict) {
  constexpr double kRate = 1.0 / 1024;  // A quarter of bfloat16's spacing below 1.
  const Tensor weight = here::ones(2, torch::kBFloat16).requires_grad_();
  weight.mutable_grad() = torch::ones_like(weight);
  torch::optim::SGD sgd(std::vector{weight}, kRate);
  c10::IValue state;
  {
    rig::Optimizer first(sgd, {.master_weights = true});
    first.step();
    state = first.state_dict();
  }
  EXPECT_TRUE(same(weight, torch::ones_like(weight)));
  {
    rig::Optimizer second(sgd, {.master_weights = true});
    second.load_state_dict(state);
    weight.detach()[1].fill_(3);
    second.step();
    EXPECT_TRUE(same(first_master_of(second), here::tensor({1 - (2 * kRate), 3 - kRate})));
  }
  const Warnings warnings;
  rig::Optimizer(sgd, {}).load_state_dict(state);
  EXPECT_THAT(warnings.seen, ElementsAre(HasSubstr("saved with master weights")));
}

TEST(MasterWeights, AreRefusedWithLossScalingOrLbfgs) {
  const std::vector parameters{here::ones(2, torch::kHalf).requires_grad_()};
  torch::optim::SGD sgd(parameters, 0.1);
  torch::optim::LBFGS lbfgs(parameters);
  const auto error = [](torch::optim::Optimizer& stock, rig::Precision precision) {
    return error_of([&] {
      const rig::Optimizer optimizer(stock, {.precision = precision, .master_weights = true});
    });
  };
  EXPECT_THAT(error(sgd, rig::Precision::Float16), HasSubstr("cannot go with loss scaling"));
  EXPECT_THAT(error(lbfgs, rig::Precision::Float32), HasSubstr("needs SGD"));
}

TEST(Ema, ADecayThatWasSetIsResumed) {
  const TempFolder folder;
  const auto run = [&](bool resumes) {
    auto net = make_mlp(0);
    rig::Ema ema(net, 0.5);
    rig::Checkpoints checkpoints(folder / "run", net, ema);
    if (!checkpoints.resume()) ema.set_decay(1 - (1.0 / 93));
    if (!resumes) checkpoints.save();
    rig::load_state_dict(net, rig::state_dict(make_mlp(1)));
    ema.update();
    return rig::state_dict(ema.averages())["0.weight"];
  };
  const Tensor unbroken = run(false);
  EXPECT_TRUE(same(run(true), unbroken));
}

}  // namespace
