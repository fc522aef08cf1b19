#include "tests/support/ranks.h"

namespace {

// Runs `loss(model, rank)` through DDP, and for all ranks on a copy in this process.
template <typename Make, typename Loss>
void expect_like_one_process(const Make& make, const Loss& loss,
                             const rig::DdpOptions& options = {.bucket_bytes = 64},
                             double tolerance = 1e-5) {
  const rig::World world;
  here::manual_seed(world.rank());
  auto net = make();
  const auto model = rig::make_ddp(net, options);
  here::manual_seed(0);
  auto reference = make();
  rig::load_state_dict(reference, rig::state_dict(net));
  for (int round = 0; round < 2; ++round) {
    net->zero_grad(round == 0);
    reference->zero_grad(round == 0);
    const auto loss_of = [&](auto& module, int rank) {
      here::manual_seed((10 * round) + rank);
      return loss(module, rank);
    };
    model.run([&] { return loss_of(net, world.rank()); }).backward();
    for (int rank = 0; rank < world.size(); ++rank) loss_of(reference, rank).backward();
    expect_mean_gradients(net, reference, tolerance);
  }
}

Tensor mlp_loss(nn::Sequential& net, int /*rank*/) {
  return net->forward(here::randn({3, 8})).square().sum();
}

TEST(Ddp, AveragesSmallAndLargeGradientsOfTwoForwardPasses) {
  expect_like_one_process(
      [] { return make_mlp(0, 1100, 2); },
      [](nn::Sequential& net, int rank) { return mlp_loss(net, rank) + mlp_loss(net, rank); });
}

TEST(Ddp, GradientsAreRoundedToBFloat16OnlyIfCompressedOverANetwork) {
  expect_like_one_process([] { return make_mlp(0); }, mlp_loss, {.compress_gradients = true}, 5e-2);
  for (const bool compress : {false, true}) {
    auto net = make_mlp(0);
    const auto model = rig::make_ddp(net, {.compress_gradients = compress});
    mlp_loss(net, 0).backward();
    const Tensor gradient = net->parameters()[0].grad();
    EXPECT_EQ(gradient.equal(gradient.to(torch::kBFloat16).to(torch::kFloat)),
              compress && rig::World().transport() != "shared memory");
  }
}

TEST(Ddp, TakesFrozenUnusedAndOddParameters) {
  const auto make = [] {
    auto bag = std::make_shared<Bag>();
    bag->parameter("frozen", here::randn(3), false);
    bag->parameter("never", here::randn(3));
    bag->parameter("only_rank_1", here::randn(30));
    bag->parameter("double", here::randn(3, torch::kDouble));
    bag->parameter("complex", here::randn(3, torch::kComplexFloat));
    bag->parameter("half", here::ones(3, torch::kBFloat16));
    bag->parameter("channels_last",
                   here::randn({2, 3, 4, 4}).contiguous(torch::MemoryFormat::ChannelsLast));
    bag->parameter("strided", here::randn({4, 4}).slice(1, 0, 2));
    bag->parameter("empty", here::randn(0));
    return bag;
  };
  expect_like_one_process(make, [](const std::shared_ptr<Bag>& bag, int rank) {
    Tensor loss = here::zeros({});
    for (const auto& item : bag->named_parameters()) {
      if (item.key() == "never" || (item.key() == "only_rank_1" && rank != 1)) continue;
      const Tensor factor =
          item.key() == "half" ? here::full(3, 12.0 * rank) : here::randn(item->sizes());
      loss = loss + (*item * factor).abs().sum();
    }
    return loss;
  });
}

TEST(Ddp, TakesParametersThatAutogradGivesOneGradient) {
  const auto make = [] {
    auto bag = std::make_shared<Bag>();
    for (const char* name : {"a", "b"}) bag->parameter(name, here::randn(1 << 20));
    return bag;
  };
  expect_like_one_process(make, [](const std::shared_ptr<Bag>& bag, int rank) {
    const auto p = bag->parameters();
    // A copy keeps the gradients of the reference, which adds up several passes, apart.
    const Tensor second = rank == rig::World().rank() && rank > 0 ? p[1] : p[1].clone() * 1;
    return ((p[0].unsqueeze(0) + second.unsqueeze(0)) * here::randn({1, 1 << 20})).sum();
  });
}

TEST(Ddp, TakesTiedAndSparseGradients) {
  SKIP_WITHOUT_SPARSE_TENSORS();
  for (const bool tied : {false, true}) {
    const auto make = [&] {
      LanguageModel model;
      model->embed->options.sparse(true);
      if (tied) rig::tie(model, "head.weight", "embed.weight");
      return model;
    };
    expect_like_one_process(make, [](LanguageModel& model, int rank) {
      return rank == 1 ? model->head(here::randn(4)).sum()
                       : model(here::randint(10, {6}, torch::kLong)).square().sum();
    });
  }
}

TEST(Ddp, TakesATieOfOwnMembersAndSparseGradientsOfOwnCode) {
  SKIP_WITHOUT_SPARSE_TENSORS();
  const auto make = [] {
    auto bag = std::make_shared<Bag>();
    for (const char* name : {"first", "a", "b", "table"})
      bag->parameter(name, here::randn({20, 2}));
    rig::tie(bag, "a", "b");
    return bag;
  };
  expect_like_one_process(make, [](const std::shared_ptr<Bag>& bag, int rank) {
    const auto p = bag->parameters();
    const Tensor rows = torch::embedding(p[3], here::tensor({rank, 7}), -1, false, /*sparse=*/true);
    return ((p[0] * p[1] * here::randn({20, 2})).sin() * p[2]).sum() + rows.square().sum();
  });
}

TEST(Ddp, NoSyncAccumulatesAndThawedParametersJoinIn) {
  const rig::World world;
  auto net = make_mlp(0);
  auto reference = make_mlp(0);
  net->parameters()[0].requires_grad_(false);
  const auto model = rig::make_ddp(net);
  model(here::ones({1, 8})).sum().backward();
  net->parameters()[0].requires_grad_(true);
  torch::optim::SGD(net->parameters(), 1.0).zero_grad();
  const Tensor x = here::randn({2, 12, 8});
  {
    const auto scope = model.no_sync();
    model(own_rows(x[0])).sum().backward();
  }
  EXPECT_FALSE(same_on_all_ranks(net->parameters()[0].grad()));
  model(own_rows(x[1])).sum().backward();
  reference->forward(x).sum().backward();
  expect_mean_gradients(net, reference);
}

struct Coder : nn::Module {
  Coder() { Module::to(here::device()); }
  std::tuple<Tensor, int> forward(const Tensor& x, int tag = 5) { return {encode(x), tag}; }
  Tensor encode(const Tensor& x) {
    calls.add_(x[0][0]);
    return norm(x);
  }
  nn::BatchNorm1d norm = register_module("norm", nn::BatchNorm1d(8));
  Tensor calls = register_buffer("calls", here::zeros({}));
};

TEST(Ddp, TakesAnySignatureOtherMethodsAndBroadcastsBuffers) {
  Coder net;
  Coder reference;
  const auto model = rig::make_ddp(net);
  here::manual_seed(0);
  const Tensor x = here::randn({12, 8});
  EXPECT_EQ(std::get<1>(model(own_rows(x))), 5);
  EXPECT_EQ(std::get<1>(model.forward(own_rows(x), 6)), 6);
  const Tensor code = model->encode(own_rows(x));
  EXPECT_TRUE(close(code, own_rows(reference.encode(x))));
  code.sum().backward();
  EXPECT_TRUE(close(net.calls, 3 * x[0][0]));
  EXPECT_TRUE(same(rig::make_ddp(nn::ReLU())(x), x.relu()));
}

TEST(Ddp, TakesTorchScript) {
  const auto script = make_script(rig::World().rank());
  const auto model = rig::make_ddp(script);
  auto reference = make_script(0);
  const Tensor x = here::randn({12, 8});
  model({own_rows(x)}).toTensor().square().sum().backward();
  reference({x}).toTensor().square().sum().backward();
  expect_mean_gradients(script, reference);
}

TEST(Ddp, TrainsAGanWithStockOptimizersAndClipping) {
  const auto train = [](bool distributed) {
    here::manual_seed(0);
    auto maker = here::placed(nn::Sequential(nn::Linear(8, 8), nn::Tanh(), nn::BatchNorm1d(8)));
    auto judge = make_mlp(1);
    std::optional<rig::Ddp<nn::SequentialImpl>> make;
    std::optional<rig::Ddp<nn::SequentialImpl>> rate;
    if (distributed) {
      make = rig::make_ddp(maker, {.bucket_bytes = 64});
      rate = rig::make_ddp(judge, {.bucket_bytes = 64});
    }
    torch::optim::SGD maker_sgd(maker->parameters(), 0.1);
    torch::optim::SGD judge_sgd(judge->parameters(), 0.1);
    for (int step = 0; step < 3; ++step) {
      const Tensor noise = here::randn({12, 8});
      const Tensor fake = make ? (*make)(own_rows(noise)) : maker->forward(noise);
      judge_sgd.zero_grad();
      judge->forward(fake.detach()).square().mean().backward();
      nn::utils::clip_grad_norm_(judge->parameters(), 0.1);
      judge_sgd.step();
      maker_sgd.zero_grad();
      (judge->forward(fake) - 1).square().mean().backward();
      maker_sgd.step();
    }
    return nn::ModuleList(maker, judge);
  };
  EXPECT_TRUE(same_state(train(true), train(false), 1e-5));
}

TEST(Ddp, RecoversFromABackwardPassThatThrew) {
  auto net = make_mlp(0);
  auto reference = make_mlp(0);
  const auto model = rig::make_ddp(net, {.bucket_bytes = 8});
  const Tensor x = here::randn({12, 8});
  const Tensor input = own_rows(x).clone().requires_grad_() * 1;
  input.register_hook([](const Tensor&) { throw rig::Error("out of memory"); });
  EXPECT_EQ(error_of([&] { model(input).sum().backward(); }), "out of memory");
  net->zero_grad();
  model(own_rows(x)).sum().backward();
  reference->forward(x).sum().backward();
  expect_mean_gradients(net, reference);
}

TEST(Ddp, NamesTheFirstParameterThatDiffers) {
  EXPECT_THAT(
      error_of([] { return rig::make_ddp(make_mlp(0, 16, rig::World().rank() == 1 ? 2 : 1)); }),
      AllOf(HasSubstr("\"2.weight\" [2, 16]"),
            HasSubstr("rank 1 has the parameter \"2.weight\" [16, 16]")));
}

TEST(Ddp, WeightsFromSkipInitMayBeLoadedOnRankZeroOrAfterWrapping) {
  const auto trained = make_mlp(3);
  auto net = [] {
    const rig::SkipInit scope;
    return make_mlp(0);
  }();
  if (rig::World().rank() == 0)
    rig::load_state_dict(net, rig::state_dict(trained), {.skip = {"2"}});
  const auto model = rig::make_ddp(net);
  EXPECT_THAT(error_of([&] { return model(here::ones({1, 8})); }), HasSubstr("\"2.weight\""));
  rig::load_state_dict(net, rig::state_dict(trained), {.skip = {"0"}});
  EXPECT_TRUE(same_state(net, trained));
}

}  // namespace
