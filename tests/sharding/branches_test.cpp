// Ranks that do different things with a fully sharded model get the right result, or an error.

#include <random>

#include "tests/sharding/sharded.h"

namespace {

TEST(ShardedBranches, RanksThatTakeRandomPathsTrainAsUnderDdp) {
  const rig::World world;
  for (const bool share_memory : {true, false}) {
    expect_like_ddp(
        [&] {
          return std::make_shared<Layers>(
              [random = std::mt19937(world.rank())](Layers& own, Tensor x) mutable {
                for (size_t left = 1 + (random() % 5); left > 0; --left)
                  x = own.through(random() % 4, x);
                return x;
              });
        },
        {}, {.block_bytes = 300, .share_memory = share_memory});
  }
}

TEST(ShardedBranches, TeamsThatUseDifferentWeightsTrainAsUnderDdp) {
  const rig::World world;
  if (world.size() % 2 != 0) GTEST_SKIP() << "it needs two equal teams";
  const auto make = layers_with([&](Layers& own, const Tensor& x) {
    return own.through(world.rank() % 2, own.through(2, x));
  });
  auto replicated = replicated_trainee(make());
  const auto net = make();
  Trainee sharded(net, rig::fully_shard(net, world.split(world.rank() % 2), kSmallBlocks));
  for (int64_t step = 0; step < 2; ++step)
    EXPECT_TRUE(close(sharded.step(step), replicated.step(step)));
  EXPECT_TRUE(same_whole_state(net, replicated.net, 1e-5));
}

TEST(ShardedBranches, TeamsMayMakeDifferentNumbersOfPassesThroughDifferentModels) {
  const rig::World world;
  if (world.size() % 2 != 0) GTEST_SKIP() << "it needs two equal teams";
  const int color = world.rank() % 2;
  const auto team = world.split(color);
  const auto make = [] {
    const auto part = layers_with([](Layers& own, const Tensor& x) { return own.through(0, x); });
    return nn::Sequential(part(), part());
  };
  auto expected = make();
  const auto trunk_and_head = make();
  const auto trunk = rig::fully_shard(trunk_and_head->ptr<Layers>(0), team);
  const auto head = rig::fully_shard(trunk_and_head->ptr<Layers>(1), team);
  const Tensor x = here::ones({1, 8});
  trunk(x).sum().backward();
  if (color == 1) head(trunk(x)).sum().backward();
  torch::optim::SGD sgd(trunk_and_head->parameters(), 0.1);
  rig::Optimizer(sgd).step();
  (expected->at<Layers>(0).forward(x).sum() + (expected->forward(x).sum() / 2)).backward();
  torch::optim::SGD(expected->parameters(), 0.1).step();
  EXPECT_TRUE(same_whole_state(trunk_and_head, expected, 1e-5));
}

TEST(ShardedBranches, BackwardMayBeginInTheExpressionThatCallsAMethod) {
  const auto make = layers_with([](Layers& own, Tensor x) {
    for (int layer = 0; layer <= rig::World().rank(); ++layer) x = own.through(layer, x);
    return x;
  });
  const auto step = [](auto&& run) {
    run.model->forward(rows_of_step(0)).sum().backward();
    run.optimizer.step();
    return run.net;
  };
  const auto sharded = step(sharded_trainee(make()));
  EXPECT_TRUE(same_whole_state(sharded, step(replicated_trainee(make())), 1e-5));
}

TEST(ShardedBranches, ARanksCallMayUseNoWeight) {
  const rig::World world;
  const auto make = layers_with([&](Layers& own, const Tensor& x) {
    return world.rank() == 1 ? x : own.through(1, own.through(0, x));
  });
  auto run = sharded_trainee(make());
  const rig::Evaluation scope(run.net);
  const Tensor x = rows_of_step(0);
  EXPECT_TRUE(same(run.model(x), make()->forward(x)));
  if (world.rank() == 0) {
    EXPECT_EQ(run.model->parameters().size(), 8);
  }
  world.barrier();
}

TEST(ShardedBranches, RanksThatStepDifferentOptimizersAreAnError) {
  auto first = sharded_trainee(make_mlp(0));
  auto second = sharded_trainee(make_mlp(0));
  for (auto* run : {&first, &second}) run->model(rows_of_step(0)).sum().backward();
  EXPECT_THAT(error_of([&] { (rig::World().rank() == 0 ? first : second).optimizer.step(); }),
              HasSubstr("different calls of a fully sharded model's optimizers"));
  EXPECT_TRUE(same_whole_state(first.net, make_mlp(0)));
}

TEST(ShardedBranches, AnEvaluationLoaderMayGiveTheRanksUnequalNumbersOfBatches) {
  const rig::World world;
  auto run = sharded_trainee(make_mlp(0, 16, 3));
  auto reference = make_mlp(0, 16, 3);
  for (const int64_t count : {1, (2 * world.size()) + 1}) {
    torch::manual_seed(0);
    const Tensor rows = torch::randn({count, 8});
    const rig::Evaluation scope(run.net);
    const Tensor sum = here::zeros({});
    for (const Tensor& batch : rig::make_loader(rows, {.batch_size = 1, .evaluation = true}))
      sum.add_(run.model(batch).sum());
    EXPECT_TRUE(close(world.all_reduce(sum), reference->forward(rows.to(here::device())).sum()));
  }
  run.step(0);
}

TEST(ShardedBranches, ARankThatEvaluatesWhileTheOthersTrainIsAnErrorOnAll) {
  auto run = sharded_trainee(make_mlp(0));
  EXPECT_THAT(error_of([&] {
                const torch::AutoGradMode mode(rig::World().rank() > 0);
                return run.model(rows_of_step(0));
              }),
              AllOf(HasSubstr("rank 0 evaluates it, but rank 1 runs it with gradients"),
                    HasSubstr("together")));
  EXPECT_TRUE(close(run.step(0), replicated_trainee(make_mlp(0)).step(0)));
}

TEST(ShardedBranches, ARankThatSkipsBackwardIsAnErrorOnAll) {
  auto run = sharded_trainee(make_mlp(0));
  const Tensor loss = run.model(rows_of_step(0)).sum();
  EXPECT_THAT(error_of<std::exception>(
                  [&] { rig::World().rank() == 0 ? run.optimizer.step() : loss.backward(); }),
              HasSubstr("rank 0 steps or clips it, but rank 1 is in its backward pass"));
  EXPECT_TRUE(close(run.step(0), replicated_trainee(make_mlp(0)).step(0)));
}

TEST(ShardedBranches, ABackwardThatThrowsLeavesNothingBehindOnceCleared) {
  bool throws = true;
  const auto make = layers_with([&](Layers& own, const Tensor& x) {
    const Tensor middle = own.through(0, x);
    if (throws) middle.register_hook([](const Tensor&) -> Tensor { throw rig::Error("broken"); });
    return own.through(2, own.through(1, middle));
  });
  for (const bool by_wrapper : {true, false}) {
    auto run = sharded_trainee(make(), {}, {.block_bytes = 600});
    throws = true;
    EXPECT_EQ(error_of([&] { run.model(rows_of_step(5)).sum().backward(); }), "broken");
    throws = false;
    by_wrapper ? run.optimizer.zero_grad() : run.net->zero_grad();
    auto replicated = replicated_trainee(make());
    const auto step = [](auto& any) {
      any.model(rows_of_step(0)).sum().backward();
      any.optimizer.step();
    };
    step(run);
    step(replicated);
    EXPECT_TRUE(same_whole_state(run.net, replicated.net, 1e-5));
  }
}

TEST(ShardedBranches, JoinIsRefused) {
  auto run = sharded_trainee(make_mlp(0));
  EXPECT_THAT(error_of([&] { rig::join(run.optimizer, [&] { run.step(0); }); }),
              HasSubstr("cannot run in join()"));
}

}  // namespace
