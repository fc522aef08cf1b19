#include "tests/support/support.h"

namespace {

namespace optim = torch::optim;
using rig::Precision;

TEST(Optimizer, TiedWeightIsSteppedOnce) {
  for (const bool by_memory : {false, true}) {
    const Tensor a = here::zeros(3).requires_grad_();
    const Tensor b = by_memory ? a.detach().requires_grad_() : a;
    optim::AdamW adamw({a, b}, 0.5);
    rig::Optimizer optimizer(adamw);
    (3 * a - b).sum().backward();
    optimizer.step();
    EXPECT_TRUE(close(a, here::full(3, -0.5)));
  }
}

// Parameters that the fused kernel takes, in an odd layout, and one that it does not.
std::vector<Tensor> awkward_parameters() {
  here::manual_seed(0);
  return {here::randn({4, 3, 5, 5}).contiguous(torch::MemoryFormat::ChannelsLast).requires_grad_(),
          here::randn({6, 6}).slice(1, 0, 3).requires_grad_(),
          here::randn(40, torch::kDouble).requires_grad_()};
}

TEST(Optimizer, EqualsTheStockStepForAnyLayoutWithASchedulerAndALateGroup) {
  const auto run = [](bool fused) {
    const auto p = awkward_parameters();
    optim::AdamW adamw({p[0], p[1]}, 0.1);
    rig::Optimizer optimizer(adamw, {.fused = fused});
    optim::StepLR schedule(adamw, 2, 0.5);
    for (int step = 0; step < 6; ++step) {
      if (step == 3)
        optimizer.add_param_group({{p[2]}, std::make_unique<optim::AdamWOptions>(0.3)});
      for (const Tensor& parameter : p)
        parameter.mutable_grad() = here::randn(parameter.sizes(), parameter.dtype());
      optimizer.step();
      schedule.step();
    }
    return p;
  };
  const auto expected = run(false);
  const auto fused = run(true);
  for (size_t i = 0; i < fused.size(); ++i) EXPECT_TRUE(close(fused[i], expected[i]));
}

TEST(Optimizer, AdagradTakesALateGroupAndSparseGradients) {
  SKIP_WITHOUT_SPARSE_TENSORS();
  auto table = here::placed(nn::Embedding(nn::EmbeddingOptions(4, 2).sparse(true)));
  const Tensor before = table->weight.detach().clone();
  optim::Adagrad adagrad({here::zeros(1).requires_grad_()}, 0.5);
  rig::Optimizer optimizer(adagrad);
  optimizer.add_param_group(table->parameters());
  table(here::tensor({1, 1})).sum().backward();
  EXPECT_TRUE(close(optimizer.clip_grad_norm(100), here::tensor(std::sqrt(8.0F))));
  optimizer.step();
  EXPECT_TRUE(close(before - table->weight,
                    here::tensor({0.0, 0.5, 0.0, 0.0}).unsqueeze(1).expand({4, 2})));
}

template <typename Stock, typename Transfer>
void expect_same_after_transfer(const Transfer& transfer) {
  auto first = make_mlp(0);
  auto second = make_mlp(1);
  Stock stock_first(first->parameters(), 0.01);
  Stock stock_second(second->parameters(), 0.01);
  rig::Optimizer a(stock_first);
  rig::Optimizer b(stock_second);
  const Tensor x = here::randn({5, 8});
  const auto step = [&](nn::Sequential& net, rig::Optimizer& optimizer) {
    optimizer.step([&] {
      optimizer.zero_grad();
      Tensor loss = net->forward(x).square().mean();
      loss.backward();
      return loss;
    });
  };
  step(first, a);
  step(first, a);
  rig::load_state_dict(second, rig::state_dict(first));
  transfer(a, b);
  step(first, a);
  step(second, b);
  EXPECT_TRUE(same_state(first, second));
}

struct CountingAdam : optim::Adam {
  using Adam::Adam;
  Tensor step(LossClosure closure = nullptr) override {
    ++calls;
    return Adam::step(closure);
  }
  static inline int calls = 0;
};

TEST(Optimizer, StateTravelsByStateDictAndByTorchSave) {
  const auto by_state_dict = [](rig::Optimizer& from, rig::Optimizer& to) {
    to.load_state_dict(from.state_dict());
  };
  expect_same_after_transfer<optim::AdamW>(by_state_dict);
  expect_same_after_transfer<optim::LBFGS>(by_state_dict);
  expect_same_after_transfer<CountingAdam>(by_state_dict);
  EXPECT_EQ(CountingAdam::calls, 4);
  expect_same_after_transfer<optim::AdamW>([](rig::Optimizer& from, rig::Optimizer& to) {
    std::stringstream stream;
    torch::save(*from, stream);
    torch::load(*to, stream);
  });
}

TEST(Optimizer, AForeignStateIsRefused) {
  optim::SGD sgd(make_mlp(0)->parameters(), 0.25);
  optim::Adam adam(make_mlp(0)->parameters());
  optim::Adam deeper(make_mlp(0, 16, 2)->parameters());
  rig::Optimizer optimizer(adam);
  EXPECT_THAT(error_of([&] { optimizer.load_state_dict(rig::Optimizer(sgd).state_dict()); }),
              HasSubstr("SGD"));
  EXPECT_THAT(error_of([&] { optimizer.load_state_dict(rig::Optimizer(deeper).state_dict()); }),
              HasSubstr("6 parameters"));
  EXPECT_THAT(c10::str(rig::Optimizer(sgd)),
              AllOf(HasSubstr("SGD"), HasSubstr("lr=0.25"), HasSubstr("fused")));
}

TEST(Optimizer, ASharedGradientIsClippedOnceAndOldGraphsAreRefused) {
  const Tensor a = here::ones(1).requires_grad_();
  const Tensor b = here::ones(1).requires_grad_();
  optim::SGD sgd({a, b}, 1.0);
  rig::Optimizer optimizer(sgd);
  const Tensor old_graph = (a * b).sum();
  a.mutable_grad() = here::full(1, 4.0);
  b.mutable_grad() = a.grad().detach();
  optimizer.clip_grad_norm(2, 1);
  optimizer.step();
  EXPECT_TRUE(close(torch::cat({a, b}), here::zeros(2)));
  EXPECT_THAT(error_of<c10::Error>([&] { old_graph.backward(); }), HasSubstr("inplace"));
}

TEST(Optimizer, ZeroGradTakesGradientsThatAreViews) {
  const Tensor p = here::ones(2).requires_grad_();
  optim::SGD sgd({p}, 1.0);
  p.mutable_grad() = here::ones(4).slice(0, 0, 2);
  rig::Optimizer(sgd).zero_grad(false);
  EXPECT_TRUE(same(p.grad(), here::zeros(2)));
}

TEST(LossScale, IsTheLossItselfUnlessInFloat16) {
  const Tensor p = here::ones(1).requires_grad_();
  optim::SGD sgd({p}, 1.0);
  const Tensor loss = p.sum();
  EXPECT_TRUE(
      rig::Optimizer(sgd, {.precision = Precision::BFloat16}).scale_loss(loss).is_same(loss));
  rig::Optimizer optimizer(sgd, {.precision = Precision::Float16});
  loss.backward();
  EXPECT_THAT(error_of([&] { optimizer.step(); }), HasSubstr("scale_loss"));
}

TEST(LossScale, IsRemovedOnceHoweverOftenGradientsAreClipped) {
  const Tensor p = here::zeros(1).requires_grad_();
  optim::SGD sgd({p}, 1.0);
  rig::Optimizer optimizer(sgd, {.precision = Precision::Float16});
  optimizer.scale_loss(3 * p.sum()).backward();
  EXPECT_TRUE(same(optimizer.clip_grad_norm(10), here::tensor(3.0F)));
  optimizer.clip_grad_value(2);
  EXPECT_THAT(error_of([&] { optimizer.scale_loss(p.sum()); }), HasSubstr("already unscaled"));
  optimizer.step();
  EXPECT_TRUE(same(p, here::full(1, -2.0)));
}

TEST(LossScale, SharedByTwoOptimizersChangesOnceARound) {
  const Tensor a = here::zeros(1).requires_grad_();
  const Tensor b = here::zeros(1).requires_grad_();
  optim::SGD sgd_a({a}, 1.0);
  optim::SGD sgd_b({b}, 1.0);
  rig::Optimizer first(sgd_a, {.precision = Precision::Float16, .loss_scale = {.initial = 8}});
  rig::Optimizer second(sgd_b, {.share_scale_with = &first});
  first.scale_loss((a * INFINITY + b).sum()).backward();
  first.step();
  second.step();
  EXPECT_TRUE(first.step_was_skipped() && !second.step_was_skipped());
  EXPECT_TRUE(same(torch::cat({a, b}), here::tensor({0.0F, -1.0F})));
  EXPECT_EQ(second.loss_scale(), 4);
}

TEST(LossScale, LbfgsRetriesAnOverflowWithALowerScale) {
  const Tensor p = here::full(1, 3.0).requires_grad_();
  optim::LBFGS lbfgs({p});
  rig::Optimizer optimizer(lbfgs, {.precision = Precision::Float16});
  optimizer.step([&] {
    optimizer.zero_grad();
    Tensor loss = (p.to(torch::kHalf) - 1).square().sum();
    optimizer.scale_loss(loss).backward();
    return loss;
  });
  EXPECT_TRUE(close(p, here::ones(1), 1e-2));
  EXPECT_EQ(optimizer.loss_scale(),
            8192);  // The first gradient, 4 times the scale, must fit float16.
}

TEST(Autocast, NestsTurnsOffAndSeesChangedWeights) {
  auto layer = here::placed(nn::Linear(nn::LinearOptions(1, 1).bias(false)));
  const Tensor x = here::ones({1, 1});
  {
    const rig::Autocast outer(Precision::BFloat16);
    layer(x);
    {
      const rig::Autocast off(Precision::Float32);
      EXPECT_EQ(layer(x).scalar_type(), torch::kFloat);
      const rig::Autocast half(Precision::Float16);
      EXPECT_EQ(layer(x).scalar_type(), torch::kHalf);
    }
    layer->weight.detach().fill_(5);
    EXPECT_TRUE(same(layer(x), here::full({1, 1}, 5, torch::kBFloat16)));
  }
  EXPECT_EQ(layer(x).scalar_type(), torch::kFloat);
}

TEST(Schedules, WarmUpThenFollowACosine) {
  optim::SGD sgd(make_mlp(0)->parameters(), 2.0);
  rig::LambdaLR schedule(sgd, rig::warmup_cosine(2, 5));
  for (const double expected : {0.0, 1.0, 2.0, 1.5, 0.5, 0.0, 0.0}) {
    EXPECT_NEAR(sgd.param_groups()[0].options().get_lr(), expected, 1e-12);
    schedule.step();
  }
}

TEST(WeightDecayGroups, DecayOnlyTrainableMatrices) {
  const auto net = make_mlp(0);
  const auto reference = make_mlp(0);
  net->parameters()[2].requires_grad_(false);
  torch::optim::SGD sgd(
      rig::weight_decay_groups(net, torch::optim::SGDOptions(0.5).weight_decay(0.2)), {1.0});
  for (auto& p : net->parameters()) p.mutable_grad() = torch::zeros_like(p);
  sgd.step();
  for (size_t i = 0; i < 4; ++i)
    EXPECT_TRUE(close(net->parameters()[i], reference->parameters()[i] * (i == 0 ? 0.9 : 1))) << i;
}

}  // namespace
