#include "tests/support/support.h"

namespace {

struct TwoFactors : nn::Module {
  Tensor forward() const { return (2 * a + 3 * b).sum(); }
  Tensor a = register_parameter("a", torch::ones(2));
  Tensor b = register_parameter("b", torch::zeros(2));
};

TEST(Tie, StockLayersBecomeOneTensor) {
  LanguageModel model;
  model->head->weight = model->embed->weight;
  EXPECT_THAT(rig::find_orphans(model), ElementsAre("head.weight"));
  const Warnings warnings;
  static_cast<void>(rig::make_ddp(model));
  EXPECT_THAT(warnings.seen, ElementsAre(AllOf(HasSubstr("head.weight"), HasSubstr("orphan"))));

  rig::tie(model, "head.weight", "embed.weight");
  EXPECT_TRUE(model->head->weight.is_same(model->embed->weight));
  EXPECT_TRUE(model->named_parameters()["head.weight"].is_same(model->embed->weight));
  EXPECT_THAT(rig::find_orphans(model), IsEmpty());
  EXPECT_THAT(rig::find_ties(model), ElementsAre(ElementsAre("embed.weight", "head.weight")));
  EXPECT_EQ(rig::parameters(model).size(), 1);
}

TEST(Tie, MembersOfOwnClassGetOneGradientAndOneStepInEitherDirection) {
  TwoFactors module;
  rig::tie(module, "a", "b");
  rig::tie(module, "b", "a");
  rig::move_to(module, torch::kDouble);
  torch::optim::SGD sgd(module.parameters(), 1.0);
  module.forward().backward();
  EXPECT_FALSE(module.b.grad().defined());
  sgd.step();
  EXPECT_TRUE(same(module.b, torch::full(2, -5.0, torch::kDouble)));
}

TEST(Tie, WorksInTorchScript) {
  const auto script = make_script(0);
  script._ivalue()->setAttr("weight", torch::zeros(2).requires_grad_());
  rig::tie(script, "weight", "bias");
  EXPECT_TRUE(script.attr("weight").toTensor().is_same(script.attr("bias").toTensor()));
}

TEST(Tie, BadNamesAndShapesAreErrors) {
  const nn::Linear layer(3, 2);
  EXPECT_THAT(error_of([&] { rig::tie(layer, "wieght", "bias"); }), HasSubstr("\"wieght\""));
  EXPECT_THAT(error_of([&] { rig::tie(layer, "weight", "bias"); }), HasSubstr("[2, 3]"));
}

TEST(Move, KeepsIntegerBuffersGradientsAndRnnWeights) {
  nn::BatchNorm1d norm(3);
  norm(torch::randn({4, 3})).sum().backward();
  rig::move_to(norm, torch::kBFloat16);
  EXPECT_EQ(norm->num_batches_tracked.scalar_type(), torch::kLong);
  EXPECT_EQ(norm->running_mean.scalar_type(), torch::kBFloat16);
  EXPECT_EQ(norm->weight.grad().scalar_type(), torch::kBFloat16);

  nn::LSTM lstm(3, 4);
  const Tensor x = torch::randn({5, 1, 3});
  const Tensor expected = std::get<0>(lstm(x));
  rig::move_to(lstm, torch::kDouble);
  const Tensor result = std::get<0>(lstm(x.to(torch::kDouble)));
  EXPECT_TRUE(close(result.to(torch::kFloat), expected));
  result.sum().backward();
  EXPECT_EQ(lstm->parameters()[0].grad().scalar_type(), torch::kDouble);
}

TEST(Move, AModuleThatWasBuiltInInferenceModeStillRuns) {
  const c10::InferenceMode inference;
  torch::nn::Linear net(3, 2);
  const torch::Tensor x = torch::randn({4, 3});
  const torch::Tensor before = net(x);
  rig::move_to(net, torch::kDouble);
  EXPECT_TRUE(net(x.to(torch::kDouble)).to(torch::kFloat).allclose(before, 1e-4, 1e-6));
}

TEST(Move, KeepsATransposedTie) {
  Bag bag;
  const Tensor a = bag.parameter("a", torch::randn({2, 3}));
  const Tensor b = bag.parameter("b", a.detach().t());
  rig::move_to(bag, torch::kDouble);
  a.detach().add_(1);
  EXPECT_TRUE(same(b, a.t()));
}

TEST(Move, AFailureLeavesTheModuleAsItWas) {
  const auto net = make_mlp(0);
  const void* memory = net->parameters()[0].data_ptr();
  EXPECT_THROW(rig::move_to(net, torch::kHalf, [] { throw std::logic_error("hook"); }),
               std::logic_error);
  EXPECT_THAT(error_of([&] { rig::move_to(net, torch::Device(torch::kCUDA, 99)); }),
              HasSubstr("stays where it was"));
  EXPECT_THAT(error_of([&] { rig::move_to(net, torch::kInt); }), HasSubstr("int32"));
  EXPECT_TRUE(same_state(net, make_mlp(0)));
  EXPECT_EQ(net->parameters()[0].data_ptr(), memory);
}

TEST(ValidateParameters, NamesWhatCameApartUnlessTheHookMendsIt) {
  for (const bool mend : {false, true}) {
    LanguageModel model;
    model->head->weight.set_data(model->embed->weight);
    const rig::Ties ties = rig::find_ties(model);
    const Warnings warnings;
    const auto stock_move = [&] {
      model->to(torch::kDouble);
      return std::make_unique<int>(7);
    };
    EXPECT_EQ(*rig::validate_parameters(model, stock_move,
                                        [&] { rig::retie(model, mend ? ties : rig::Ties()); }),
              7);
    if (mend) {
      EXPECT_THAT(warnings.seen, IsEmpty());
    } else {
      EXPECT_THAT(warnings.seen, ElementsAre(AllOf(HasSubstr("had 1"), HasSubstr("has 2"),
                                                   HasSubstr("\"head.weight\""))));
    }
  }
}

TEST(Evaluation, RestoresEachSubmodulesOwnFlag) {
  nn::BatchNorm1d frozen(2);
  nn::Sequential net(nn::Dropout(), frozen);
  frozen->eval();
  const auto script = make_script(0);
  {
    const rig::Evaluation scope(frozen, net, script);
    EXPECT_FALSE(net->is_training() || net[0]->is_training() || script.is_training());
    EXPECT_TRUE(torch::ones(1).is_inference());
  }
  EXPECT_TRUE(net->is_training() && net[0]->is_training() && script.is_training());
  EXPECT_FALSE(frozen->is_training());
  const rig::NoGradEvaluation scope(net);
  EXPECT_FALSE(torch::ones(1).is_inference() || torch::GradMode::is_enabled());
  static_assert(!std::is_default_constructible_v<rig::Evaluation>);
}

struct Task {
  struct promise_type;
};

TEST(Evaluation, WrapsACallableButNoCoroutine) {
  nn::Dropout dropout;
  auto predict = rig::evaluating([&](const Tensor& x) { return dropout(x); }, dropout);
  EXPECT_TRUE(same(predict(torch::ones(99)), torch::ones(99)));
  EXPECT_TRUE(dropout->is_training());
  [[maybe_unused]] auto coroutine = rig::evaluating([](int) { return Task(); }, dropout);
  static_assert(!std::invocable<decltype(coroutine)&, int>);
}

}  // namespace
